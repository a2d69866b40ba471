"""Numbers and text as people read them."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """With line breaks and escape codes spelled out, so that a name cannot redraw the terminal."""
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in text)


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def clipped(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def some(paths: Iterable[str], most: int = 1) -> str:
    """Such as "layers.0 and 29 more"."""
    names = [path or "@root" for path in dict.fromkeys(paths)]
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(number: int) -> str:
    """A parameter count: 950, 3.5K, 135M, 7.2B."""
    for limit, letter in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= limit * 0.9995:
            return f"{number / limit:.3g}{letter}"
    return str(number)


def memory(size: int | None) -> str:
    if size is None:
        return "–"
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{size} bytes"


def duration(seconds: float | None) -> str:
    """To three digits, in a unit that suits it: 40 µs, 137 ms, 4.12 s, 3.5 h."""
    if seconds is None:
        return "–"
    for least_s, unit_s, unit in ((7200, 3600, "h"), (1, 1, "s"), (1e-4, 1e-3, "ms"), (1e-9, 1e-6, "µs")):
        if seconds >= least_s:
            value = seconds / unit_s
            return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return "0 s"


def duration_ms(milliseconds: float | None) -> str:
    return duration(milliseconds and milliseconds / 1000)
