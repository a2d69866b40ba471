"""Runs `Plan.regional()` and `Plan.linked()` on many architectures, and writes docs/compatibility.md."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch
import transformers

from benchmarks.sweep import causal_models, causal_sweep, compatibility_page, linked_steps
from benchmarks.sweep.architectures import ARCHITECTURES
from benchmarks.sweep.causal_sweep import Outcome
from benchmarks.sweep.findings import Finding, generation, observe
from benchmarks.sweep.linked_steps import LinkedFinding
from tests.models import CountingBackend

PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
NEW_TOKENS = 4


def examine(name: str, backend: str) -> list[Finding]:
    """The forward pass, and `generate` where there is one."""
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    model, inputs = architecture.model().eval(), architecture.inputs()
    findings = [observe(model, lambda: model(**inputs), CountingBackend(backend))]
    if isinstance(model, transformers.GenerationMixin):
        generate = generation(model, inputs["input_ids"], NEW_TOKENS)
        findings.append(observe(model, generate, CountingBackend("aot_eager")))
    return findings


def examine_linked(name: str) -> dict[str, LinkedFinding]:
    torch.manual_seed(0)
    return linked_steps.examine(ARCHITECTURES[name].model(), ARCHITECTURES[name].inputs())


def _sweep_architecture(name: str, backend: str) -> Outcome:
    outcome = Outcome(*examine(name, backend), linked=examine_linked(name))
    notes = [
        *compatibility_page.state_notes(name, outcome.findings),
        *compatibility_page.link_notes(name, outcome),
    ]
    print(compatibility_page.architecture_row(name, outcome), *notes, sep="\n", flush=True)
    return outcome


def _sweep_causal_model(name: str) -> Outcome:
    outcome = causal_sweep.examine(name)
    rows = [compatibility_page.registry_row(name, outcome)] if outcome.findings else []
    left_out = [f"- {name}, {outcome.left_out}"] if outcome.left_out else []
    notes = [*compatibility_page.registry_notes(name, outcome), *compatibility_page.link_notes(name, outcome)]
    print(*rows, *notes, *left_out, sep="\n", flush=True)
    return outcome


def _write_json(path: Path, tables: dict[str, dict[str, Outcome]]) -> None:
    path.write_text(json.dumps(tables, default=asdict, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only print these, and leave the page as it is")
    parser.add_argument("--backend", default="inductor", help="for the architectures' forward pass")
    parser.add_argument("--registry", action="store_true", help="only print the causal language models")
    parser.add_argument("--json", type=Path, help="also write each model's figures to this file")
    options = parser.parse_args(arguments)
    known = {*causal_models.REGISTRY, *([] if options.registry else ARCHITECTURES)}
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"unknown models: {', '.join(unknown)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"no such folder: {options.json.parent}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = _options(arguments)
    transformers.logging.set_verbosity_error()
    architectures = {
        name: _sweep_architecture(name, options.backend)
        for name in options.names or ARCHITECTURES
        if name in ARCHITECTURES and not options.registry
    }
    causal = [name for name in options.names if name not in architectures]
    registry = {
        name: _sweep_causal_model(name) for name in (causal if options.names else causal_models.names())
    }
    if registry:
        print(compatibility_page.summary(registry))
    tables = {"architectures": architectures, "registry": registry}
    if options.json:
        _write_json(options.json, tables)
    if not options.names and not options.registry:
        text = compatibility_page.page(architectures, registry, options.backend, NEW_TOKENS)
        PAGE.write_text(text, encoding="utf-8")
    lost = [
        f"{name} no longer links its {step} step, as the released version did."
        for table, outcomes in tables.items()
        for name, outcome in outcomes.items()
        for step in linked_steps.lost_links(table, name, outcome.linked)
    ]
    print(*lost, sep="\n")
    outcomes = [*architectures.values(), *registry.values()]
    return 1 if lost or any(outcome.wrong or outcome.silently_eager for outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
