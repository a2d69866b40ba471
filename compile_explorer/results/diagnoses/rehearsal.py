"""What a check for a card found, beyond what any check does."""

from dataclasses import dataclass

from compile_explorer.present.document import Fact
from compile_explorer.present.wording import count
from compile_explorer.results.findings import Problem


@dataclass(frozen=True)
class NoCudaGraph:
    """Work that would run without a CUDA graph, though the plan asks for one."""

    path: str
    """The region's, or a linked model's."""
    cause: str
    """Such as "a tensor on the host", "a written input", "an unsafe operation" or "a changing shape"."""
    detail: str
    file: str = ""
    line: int = 0
    """0 where torch tells none."""
    source: str = ""
    remedy: str = ""

    @property
    def known_as(self) -> str:
        """In a baseline, which holds no line number."""
        return f"{self.cause}: {self.source}"

    def __str__(self) -> str:
        place = f" at {self.file}:{self.line}{self.source and f': `{self.source}`'}" if self.line else ""
        return f"{self.cause}{place}. {self.detail}"

    def as_problem(self) -> Problem:
        return Problem(self.path, "no CUDA graph", str(self))


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    card: str
    """The name of the card that the code was generated for."""
    kernels: dict[str, int]
    """How many calls the generated code has, by kind: "Triton", "C++" for the host, and "library"."""
    asking: tuple[str, ...]
    """The regions whose settings ask for CUDA graphs, and that ran compiled on the card."""
    recorded_whole: tuple[str, ...]
    """Those of them that are one graph, all of which torch would record."""
    no_cuda_graph: tuple[NoCudaGraph, ...]
    passing: tuple[NoCudaGraph, ...]
    """These are no problem: a few sizes, which each get a CUDA graph, and the call that makes a static cache."""
    compiled_by_generate: tuple[str, ...] = ()
    """The models that `generate` would compile by itself. The rest of the report holds once it is told not to."""

    def takeovers(self) -> list[Problem]:
        detail = (
            "With this cache on a card, generate compiles all of {} by itself, in place of the plan's regions. Pass "
            "disable_compile=True to generate, or set it in the generation_config. The rehearsal ran with that set."
        )
        return [Problem(None, "taken over", detail.format(name)) for name in self.compiled_by_generate]

    def rows(self) -> list[Fact]:
        calls = [
            count(number, "library call" if kind == "library" else f"{kind} kernel")
            for kind, number in sorted(self.kernels.items())
        ]
        rows = [
            (
                "rehearsal",
                f"on fake tensors, for the card {self.card}. No kernel was built, launched or recorded",
            ),
            ("generated", ", ".join(calls) or "no code"),
        ]
        if not self.asking:
            return [*rows, ("CUDA graphs", "no region ran compiled with settings that ask for them")]
        share = f"{len(self.recorded_whole):,} of {count(len(self.asking), 'region')}"
        condition = "only with disable_compile=True, " if self.compiled_by_generate else ""
        return [*rows, ("CUDA graphs", f"{condition}torch would record {share} whole")]
