import _imp
import json
import os
import pickle
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config
from torch._inductor.cpp_builder import CppBuilder
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from compile_explorer.errors import CompileError, ExplorerWarning, FileError, TrialError
from compile_explorer.runtime.shipping import compiled_file, origin
from compile_explorer.torch_private import cache_artifacts, other_cards
from compile_explorer.torch_private.measuring.trials import empty_compile_caches
from tests.diagnoses.blocks import Plain, rows, stack

pytestmark = pytest.mark.slow
PLAN = ce.Plan.regional(backend="inductor")


class Block(Plain):
    """A product between its pointwise parts gives it two kernels, which are built as one library."""

    def forward(self, x):
        return self.linear(x.sin()).tanh()


def build():
    return stack(Block, Block), rows()


def train(model):
    model.zero_grad()
    output = model(rows().requires_grad_())
    output.sum().backward()
    return [output, *(parameter.grad for parameter in model.parameters())]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, (model, _) = tmp_path_factory.mktemp("compiled") / "model.compiled", build()
    with ce.apply(model, PLAN) as applied:
        train(model)
        applied.save_compiled(path)
    return path


@contextmanager
def without_caches_or_a_compiler():
    with pytest.MonkeyPatch.context() as patch, empty_compile_caches():
        patch.setattr(CppBuilder, "build", lambda builder: pytest.fail("the C++ compiler ran"))
        yield


def is_all_from_the_file(applied):
    return all(s.graphs and s.graphs_from_file == s.graphs and not s.notes for s in applied.status().values())


def with_manifest(saved, path, change):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        manifest = json.loads(old.read("manifest.json"))
        change(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
        new.comment = old.comment
    path.write_bytes(compiled_file.with_digest(path.read_bytes()))
    return path


def test_other_weights_train_from_the_file_and_can_be_saved_again(saved, tmp_path):
    for source in (saved, tmp_path / "again.compiled"):
        model = torch.nn.Sequential(Block(), Block())
        expected = train(model)
        service = ce.Plan.regional(backend="inductor", on_error="raise")
        with without_caches_or_a_compiler(), ce.apply(model, service, compiled=source) as applied:
            torch.testing.assert_close(train(model), expected)
            assert is_all_from_the_file(applied)
            applied.save_compiled(tmp_path / "again.compiled")


@torch.no_grad()
def test_a_linked_plans_outer_graph_is_saved_too(tmp_path):
    first, second = (stack(Block, Block, torch.nn.Softplus) for _ in range(2))
    with ce.apply(first, ce.Plan.linked()) as applied:
        expected = first(rows())
        applied.save_compiled(tmp_path / "linked")
    with (
        without_caches_or_a_compiler(),
        ce.apply(second, ce.Plan.linked(), compiled=tmp_path / "linked") as applied,
    ):
        assert torch.equal(second(rows()), expected)
        assert [
            graph.is_from_file for runner in applied._linking.runners for graph in runner.ledger.graphs
        ] == [True]


def test_changed_code_is_compiled_anew_and_the_status_says_so(saved):
    class Changed(Plain):
        def forward(self, x):
            return self.linear(x)

    model = stack(Changed, Changed)
    expected = train(model)
    with ce.apply(model, PLAN, compiled=saved) as applied:
        torch.testing.assert_close(train(model), expected)
    status = applied.status()["0"]
    assert (status.state, status.graphs_from_file) == ("compiled", ())
    assert "was not in" in status.notes[0]


@pytest.mark.parametrize("name", ["torch", "Python", "device", "processor", "instruction sets", "plan"])
def test_a_file_from_elsewhere_is_not_loaded(saved, tmp_path, monkeypatch, name):
    monkeypatch.setattr(cache_artifacts, "load", lambda *_: pytest.fail("it was loaded"))
    path = with_manifest(
        saved, tmp_path / "other", lambda manifest: manifest["origin"].update({name: "elsewhere"})
    )
    with pytest.warns(
        ExplorerWarning, match=f"saved for another {name.replace('instruction sets', 'processor')}"
    ):
        ce.apply(build()[0], PLAN, compiled=path).undo()


def test_a_plan_with_other_settings_of_dynamos_is_another_plan(saved):
    plan = ce.Plan.regional(backend="inductor", dynamo={"capture_scalar_outputs": True})
    with pytest.warns(ExplorerWarning, match="another plan.*capture_scalar_outputs"):
        ce.apply(build()[0], plan, compiled=saved).undo()


def test_the_order_of_its_options_makes_no_other_plan():
    def of(**options):
        plan = ce.Plan.regional(options=options).compile("0", dynamic=True)
        return origin.origin_of(plan, [torch.device("cpu")])

    saved = of(max_fusion_size=32, epilogue_fusion=False)
    assert origin.difference(saved, of(epilogue_fusion=False, max_fusion_size=32), True) is None
    assert "another plan" in origin.difference(saved, of(epilogue_fusion=False, max_fusion_size=8), True)


def test_another_plan_costs_a_normal_compile(saved):
    model, _ = build()
    expected = train(model)
    with pytest.warns(ExplorerWarning, match=r"another plan, ce\.Plan\.regional") as caught:
        applied = ce.apply(model, ce.Plan().compile("0", backend="inductor"), compiled=saved)
    with applied:
        torch.testing.assert_close(train(model), expected)
    status = applied.status()["0"]
    assert (status.state, status.graphs_from_file, status.notes) == (
        "compiled",
        (),
        (str(caught[0].message),),
    )
    assert caught[0].filename == __file__


def test_every_flipped_byte_and_every_truncation_is_noticed(monkeypatch):
    manifest = compiled_file.Manifest(
        **compiled_file.Manifest.header(), origin={}, threads=1, kernels={"source": ("library.so", "kernel")}
    )
    contents = compiled_file.Contents(manifest, b"graphs" * 9, {"library.so": b"code" * 9})
    content = compiled_file.packed(contents)

    def read(content):
        monkeypatch.setattr(compiled_file, "read_bytes", lambda *_, **__: content)
        return compiled_file.read("file")

    assert read(content) == contents
    for at, byte in enumerate(content):
        flipped = [content[:at] + bytes([byte ^ mask]) + content[at + 1 :] for mask in (1, 3, 0x20, 0xFF)]
        for damaged in (*flipped, content[:at], content[at + 1 :], content + content[at : at + 1]):
            with pytest.raises(FileError):
                read(damaged)


def test_a_damaged_file_gives_a_warning_and_nothing_of_it_is_loaded(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_artifacts, "load", lambda *_: pytest.fail("it was loaded"))
    content = bytearray(saved.read_bytes())
    content[10] ^= 1  # A member's time, which no checksum of zip's covers.
    (tmp_path / "damaged").write_bytes(content)
    with pytest.warns(ExplorerWarning, match="damaged.*digest"):
        ce.apply(build()[0], PLAN, compiled=tmp_path / "damaged").undo()


def test_a_file_fits_every_card_of_its_kind(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda card: "Other" if card.index == 2 else "Same")
    saved, alike, other = (origin.origin_of(PLAN, [torch.device("cuda", index)]) for index in range(3))
    assert origin.difference(saved, alike, has_cpp_kernels=False) is None
    assert "another device" in origin.difference(saved, other, has_cpp_kernels=False)


def test_reading_an_entry_for_its_kernels_puts_no_constant_on_the_card_that_saved_it(monkeypatch):
    bundle = SimpleNamespace(kernel_artifacts=[kernel := SimpleNamespace(kernel_hash="key")])
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:99")
        content = pickle.dumps(SimpleNamespace(constants=[torch.ones(2)], _triton_bundle=bundle))
    with pytest.raises(RuntimeError, match="CUDA"):
        pickle.loads(content)
    assert other_cards.binaries([SimpleNamespace(content=content)]) == {"key": kernel}


ON_A_CARD = """
import re, sys, torch, compile_explorer as ce
from tests.shipping.test_compiled_files import Block, is_all_from_the_file, rows, stack

role, file, device = sys.argv[1:]
torch.cuda.set_device(torch.device(device).index or 0)
model, x = stack(Block, Block).to(device), rows().to(device).requires_grad_()

def step():
    output = model(x)
    return output, torch.autograd.grad(output.sum(), [x, *model.parameters()])

expected = step()
applied = ce.apply(model, ce.Plan.regional(backend="inductor"), compiled=None if role == "save" else file)
torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-4)
if role == "load":
    assert is_all_from_the_file(applied), applied.status()
elif role == "load kernels":
    notes = applied.status()["0"].notes
    assert re.search(r"held ([1-9][0-9]*) of its \\1 built", " ".join(notes)), notes
    assert device == "cuda:0" or not torch.cuda.max_memory_allocated(0)
else:
    applied.save_compiled(file)
"""


def on_a_card(folder, role, device="cuda", **variables):
    """In a new process, with empty caches."""
    empty = dict.fromkeys(
        ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), str(folder / role.replace(" ", "_"))
    )
    command = [sys.executable, "-c", ON_A_CARD, role, folder / "file", device]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | empty | variables, check=True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_new_process_trains_on_a_card_from_the_file(tmp_path):
    for role in ("save", "load"):
        on_a_card(tmp_path, role)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_second_card_runs_from_the_file_if_it_is_the_only_one_shown(tmp_path):
    for card, role in enumerate(("save", "load")):
        shown = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[card]
        on_a_card(tmp_path, role, CUDA_VISIBLE_DEVICES=shown)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_second_card_beside_the_first_takes_the_files_kernels(tmp_path):
    on_a_card(tmp_path, "save", "cuda:0")
    if torch.cuda.device_count() > 1:
        on_a_card(tmp_path, "load kernels", "cuda:1")
        return
    # With one card, the file claims another, and a tag changes Inductor's keys as another index would.
    other = with_manifest(tmp_path / "file", tmp_path / "other", lambda held: held.update(cards=["cuda:1"]))
    other.replace(tmp_path / "file")
    on_a_card(tmp_path, "load kernels", "cuda:0", TORCH_COMPILE_CACHE_KEY_TAG="another card")


def test_kernels_load_where_python_imports_only_pyd_files(saved, monkeypatch):
    monkeypatch.setattr(cache_artifacts, "EXTENSION_SUFFIXES", [".pyd"])
    suffixes = _imp.extension_suffixes()
    monkeypatch.setattr(_imp, "extension_suffixes", lambda: [*suffixes[:-1], ".pyd"])
    model, _ = build()
    expected = train(model)
    with without_caches_or_a_compiler(), ce.apply(model, PLAN, compiled=saved) as applied:
        torch.testing.assert_close(train(model), expected)
        assert is_all_from_the_file(applied)


def test_a_missing_or_newer_file_and_caches_that_are_off_are_named(saved, tmp_path):
    newer = with_manifest(saved, tmp_path / "newer", lambda manifest: manifest.update(version=99))
    for path, cause in ((tmp_path / "absent", "No such file"), (newer, "Upgrade"), (saved, "switched off")):
        with config.patch(fx_graph_cache=False), pytest.warns(ExplorerWarning, match=cause):
            ce.apply(build()[0], PLAN, compiled=path).undo()


def test_what_is_no_path_is_refused_before_the_plan_is_applied():
    model, _ = build()
    with pytest.raises(FileError, match="path of a file"):
        ce.apply(model, PLAN, compiled=True)
    assert ce.applied_to(model) is None


def test_saving_too_early_keeps_the_old_file_and_another_backend_warns(tmp_path):
    (path := tmp_path / "model.compiled").write_text("earlier")
    model, inputs = build()
    with ce.apply(model, ce.Plan.regional(backend="eager")) as applied:
        with pytest.raises(CompileError, match="Run the model first"):
            applied.save_compiled(path)
        assert path.read_text() == "earlier"
        model(inputs.requires_grad_())
        with pytest.warns(ExplorerWarning, match="1 of 1 graphs are not in the file") as caught:
            applied.save_compiled(path, overwrite=True)
    assert caught[0].filename == __file__


def test_the_export_tab_saves_the_trial_that_is_shown(session, tmp_path):
    # The GPU check runs other tests of this file, on a machine without ipywidgets.
    from tests.ui.widgets import QUICK, messages, send, text

    model, inputs = build()
    ex = ce.explore(model, inputs, plan=PLAN)
    with pytest.raises(TrialError, match="Press Run"):
        ex.save_compiled(tmp_path / "model.compiled")
    ex._store.session = session
    try:
        ex.run(**QUICK)
        ex.wait()
        ex.save_compiled(tmp_path / "at once")
        ex.plan = ce.Plan.full(backend="eager")
        ex.run(**QUICK)
        ex.wait()
        with pytest.raises(TrialError, match="go back to one"):
            ex.save_compiled(tmp_path / "model.compiled")
        ex.restore(0)
        ex.show("export")
        send(ex._shown().panels["export"].link, label="Compiled", path=str(tmp_path / "model.compiled"))
        assert ex.wait() is ex.results[0]
        assert len(ex.results) == 2
        assert "It holds code that runs" in text(ex)
        hint = messages(ex)[0].splitlines()[-1]
    finally:
        ex._store.session = None
        ex.close()
    with without_caches_or_a_compiler(), torch.no_grad():
        for line in (hint, "ce.apply(model, PLAN, compiled=tmp_path / 'at once')"):
            model, inputs = build()
            with eval(line) as applied:
                actual = model(inputs)
            torch.testing.assert_close(actual, model(inputs))
            assert is_all_from_the_file(applied)


@pytest.mark.parametrize(("backend", "code"), [("inductor", 0), ("eager", 2)])
def test_measure_writes_the_file_where_there_is_code(tmp_path, monkeypatch, backend, code):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setattr("compile_explorer.worker.jobs.measure_job.start_toolchains", lambda *_: 0.0)
    arguments = ["measure", "tests.shipping.test_compiled_files:build", "--backend", backend, "--in-process"]
    arguments += ["--sampling-s", "0", "--no-warm-compile", "--save-compiled", str(tmp_path / "file")]
    assert CliRunner().invoke(app, arguments).exit_code == code
    assert zipfile.is_zipfile(tmp_path / "file") == (code == 0)
