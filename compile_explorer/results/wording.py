"""Numbers and text as people read them."""


def printable(text: str) -> str:
    """With line breaks and escape codes spelled out, so that a name cannot redraw the terminal."""
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in text)


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(number: int) -> str:
    """A parameter count: 950, 3.5K, 135M, 7.2B."""
    for limit, letter in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= limit * 0.9995:
            return f"{number / limit:.3g}{letter}"
    return str(number)


def seconds(value: float) -> str:
    return milliseconds(value * 1000) if 0 < value < 1 else f"{value:,.1f} s"


def milliseconds(value: float) -> str:
    if 0 < value < 0.1:
        return f"{value * 1000:.3g} µs"
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"
