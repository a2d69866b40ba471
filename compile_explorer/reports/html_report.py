"""A comparison as HTML: a fragment for a notebook, and a page that needs no other file."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape

from compile_explorer.reports.break_even import break_even_figure
from compile_explorer.reports.markup import tag
from compile_explorer.reports.theme import png
from compile_explorer.results import comparison_table, wording
from compile_explorer.results.batches import TITLES, advice, batch_rows, batches_in_words
from compile_explorer.results.result import Result
from compile_explorer.results.text import memory

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #30363d; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; margin: 1rem 0 }
th, td { padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #dde1e6; vertical-align: top }
pre { background: #f4f6f8; padding: .7rem; white-space: pre-wrap }
h2 { margin-top: 2.5rem } summary { cursor: pointer }
"""
_MOST_BATCHES = 200
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_METHOD = (
    "Each plan was timed in pairs with eager; the range of a speed-up is its 99.7% interval. In the plot, each "
    "trial is scaled so that their eager steps agree. A dot marks a break-even, and a diamond a change of lead."
)


def overview(results: Mapping[str, Result], failures: Mapping[str, str]) -> str:
    conclusion = comparison_table.conclusion(results)
    parts = [tag("p", conclusion)]
    if results:
        picture = b64encode(png(break_even_figure(results), transparent=False)).decode()
        alt = escape(f"Total time against number of steps. {conclusion}")
        parts += [
            table(comparison_table.rows(results)),
            f'<img src="data:image/png;base64,{picture}" alt="{alt}" width="720" style="max-width: 100%">',
        ]
    parts += [tag("p", remark) for remark in comparison_table.remarks(results, failures)]
    # The classes keep a notebook from typesetting a name such as $a$.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def page(results: Mapping[str, Result], failures: Mapping[str, str]) -> str:
    workload = next((result.workload for result in results.values()), "")
    body = [
        tag("h1", "Is it worth compiling?"),
        tag("p", workload),
        overview(results, failures),
        tag("p", _METHOD),
    ]
    body += [tag("h2", name) + _details(result) for name, result in results.items()]
    body += [tag("h2", name) + tag("pre", failure) for name, failure in failures.items()]
    return document(workload, body)


def document(title: str, body: Sequence[str]) -> str:
    head = [
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        tag("title", f"compile-explorer: {title}"),
        f"<style>{_STYLE}</style>",
    ]
    return "\n".join(
        ['<!doctype html>\n<html lang="en"><head>', *head, "</head><body>", *body, "</body></html>\n"]
    )


def _details(result: Result) -> str:
    def size(value: int | None) -> str:
        return "–" if value is None else memory(value)

    ms, warm, difference = wording.milliseconds, result.warm_compile_s, result.largest_difference
    figures = [
        ("", "Plan", "Eager"),
        ("Step, p50", ms(result.step_ms), ms(result.eager_step_ms)),
        ("Step, p95", ms(result.step_p95_ms), ms(result.eager_step_p95_ms)),
        ("Peak memory", size(result.peak_memory_bytes), size(result.eager_peak_memory_bytes)),
        ("Compile, cold", wording.seconds(result.compile_s), ""),
        ("Compile, from the disk cache", "–" if warm is None else wording.seconds(warm), ""),
        ("Largest difference from eager", "–" if difference is None else f"{difference:.2g}", ""),
        ("Pairs timed", f"{sum(not sample.recompiled for sample in result.samples):,}", ""),
    ]
    regions = [
        (path or "@root", status.state, status.backend, wording.seconds(status.compile_s), status.reason)
        for path, status in result.regions.items()
    ]
    batches = result.batches
    facts = {"model": result.model, **vars(result.environment)}
    settings = facts.pop("settings")
    environment = [(name, str(value)) for name, value in facts.items() if value is not None]
    environment += [("settings", "not recorded")] * (settings is None)
    environment += [(name, str(value)) for name, value in (settings or {}).items()]
    return (
        tag("pre", f"plan = {result.plan!r}")
        + table(figures)
        + folded(
            wording.count(len(regions), "region"),
            [("Region", "State", "Backend", "Compile", "Why"), *regions],
        )
        + (
            folded(batches_in_words(batches), [TITLES, *batch_rows(batches, _MOST_BATCHES)])
            if len(batches) > 1
            else ""
        )
        + (tag("p", advice(result.plan, result.suggested_plan)) if result.suggested_plan else "")
        + folded("Environment", [("Setting", "Value"), *environment])
    )


def folded(title: str, rows: Sequence[Sequence[str]]) -> str:
    return f"<details>{tag('summary', title)}{table(rows)}</details>"


def table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], name: str) -> str:
        return (
            "<tr>"
            + "".join(f'<{name} style="text-align: left">{escape(c)}</{name}>' for c in cells)
            + "</tr>"
        )

    return f"<table><thead>{row(rows[0], 'th')}</thead><tbody>{''.join(row(r, 'td') for r in rows[1:])}</tbody></table>"
