"""HTML for the widgets and the report."""

from html import escape


def tag(name: str, text: object, css_class: str = "") -> str:
    """Markup around text. Whatever comes from a model or a user enters the page through here."""
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attribute}>{escape(str(text))}</{name}>"


def note(text: str, tone: str = "plain") -> str:
    return tag("div", text, f"ce-note ce-note-{tone}")


def table(titles: list[str], rows: list[list[str]]) -> str:
    head = "".join(tag("th", title) for title in titles)
    body = "".join(f"<tr>{''.join(tag('td', cell) for cell in row)}</tr>" for row in rows)
    return f'<div class="ce-scroll"><table><tr>{head}</tr>{body}</table></div>'


def folded(title: str, text: str) -> str:
    return f"<details>{tag('summary', title)}{tag('pre', text, 'ce-source')}</details>"
