"""Named results as versioned JSON, and as CSV."""

import json
from collections.abc import Mapping
from typing import Any

from compile_explorer.file_kinds import Kind, save, table_text
from compile_explorer.files import FilePath
from compile_explorer.formats.saved_file import SavedFile
from compile_explorer.results.result import Result, shown_verdict
from compile_explorer.results.result_file import SavedResult, result_to_data
from compile_explorer.workloads.environment import settings_in_words

_FIGURES = (
    *("verdict", "speedup", "speedup_low", "speedup_high", "step_ms", "step_p95_ms", "eager_step_ms"),
    *("eager_step_p95_ms", "compile_s", "warm_compile_s", "break_even_steps", "matches_eager"),
    *("largest_difference", "peak_memory_bytes", "eager_peak_memory_bytes", "first_token_ms", "tokens_per_s"),
)
_COLUMNS = (
    *("name", *_FIGURES, "plan", "workload", "device", "card", "dtype", "torch", "notes", "failure"),
    *("model", "settings"),
)


class SavedComparison(SavedFile):
    FORMAT = "compile_explorer.comparison"
    VERSION = 2
    MAX_BYTES = SavedResult.MAX_BYTES
    NOUN = "comparison"
    HINT = "ce.Result.load reads a single result."

    results: dict[str, SavedResult]
    failures: dict[str, str]


def comparison_to_data(results: Mapping[str, Result], failures: Mapping[str, str]) -> dict[str, Any]:
    saved = {name: result_to_data(result) for name, result in results.items()}
    return SavedComparison.header() | {"results": saved, "failures": dict(failures)}


def save_comparison(
    results: Mapping[str, Result], failures: Mapping[str, str], path: FilePath, overwrite: bool
) -> None:
    text = json.dumps(comparison_to_data(results, failures), indent=1, allow_nan=False) + "\n"
    save(path, text, Kind.COMPARISON, overwrite)


def save_csv(
    results: Mapping[str, Result], failures: Mapping[str, str], path: FilePath, overwrite: bool
) -> None:
    rows = [{"name": name} | _cells(result) for name, result in results.items()]
    rows += [{"name": name, "failure": failure} for name, failure in failures.items()]
    save(path, table_text(_COLUMNS, rows), Kind.TABLE, overwrite)


def _cells(result: Result) -> dict[str, Any]:
    low, high = result.speedup_interval
    return {
        **vars(result),
        **vars(result.environment),
        **(vars(result.generation) if result.generation else {}),
        "verdict": shown_verdict(result),
        "matches_eager": {True: "true", False: "false", None: ""}[result.matches_eager],
        "speedup_low": low,
        "speedup_high": high,
        "model": str(result.model or "not recorded"),
        "settings": ", ".join(settings_in_words(result.environment)),
        "plan": repr(result.plan),
        "notes": " ".join(filter(None, [result.reason, *result.notes])),
    }
