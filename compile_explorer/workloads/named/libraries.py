"""Telling a missing library from other failures, whose remedies would mislead."""


def missing_library(error: BaseException | None) -> str | None:
    """What to say if `error` comes from an import that failed."""
    while error is not None and not isinstance(error, ImportError):
        error = error.__cause__
    if error is None:
        return None
    cause = " ".join(str(error).split())[:400].rstrip(".")
    is_absent = isinstance(error, ModuleNotFoundError) and error.name
    library = (
        f"the library that provides {error.name!r}" if is_absent else "or upgrade the library that it names"
    )
    return f"{cause}.\nInstall {library}, in the Python that you run this with."
