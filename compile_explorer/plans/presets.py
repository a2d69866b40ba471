"""The plans that have a name: in the explorer, on the command line and among tuning's candidates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    title: str
    about: str
    selectors: tuple[str, ...]
    is_linked: bool = False

    @property
    def selector(self) -> str:
        """All of `selectors` as one, which may be used where one of them matches nothing."""
        return ", ".join(self.selectors)


PRESETS = {
    "eager": Preset("Eager", "Compile nothing", ()),
    "regional": Preset("Regional", "Compile each repeated block", ("@repeated",)),
    "regional+rest": Preset(
        "Regional + rest", "Compile each repeated block, and the modules around them", ("@repeated", "@rest")
    ),
    "linked": Preset(
        "Linked", "Trace the model into one graph, and compile each kind of block once", ("@repeated",), True
    ),
    "full": Preset("Whole model", "Compile the model as one region", ("@root",)),
}
