"""The colours and the file format that all plots share."""

import io
from dataclasses import dataclass

from matplotlib.figure import Figure

DPI = 160


@dataclass(frozen=True)
class Theme:
    text: str
    lines: str


LIGHT = Theme(text="#30363d", lines="#dde1e6")
DARK = Theme(text="#dfe3e8", lines="#3a3f46")


def png(figure: Figure, dpi: int = DPI, transparent: bool = True) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi, transparent=transparent, pil_kwargs={"compress_level": 3})
    return file.getvalue()
