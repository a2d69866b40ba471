"""What readers see without running anything. nbval runs the notebooks themselves."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_server.serverapp import ServerApp
from nbval.plugin import get_sanitize_patterns

FOLDER = Path(__file__).parents[2] / "notebooks"
PATTERNS = get_sanitize_patterns((FOLDER / "nbval.cfg").read_text(encoding="utf-8"))


def sanitized(text):
    for pattern, replacement in PATTERNS:
        text = re.sub(pattern, replacement, text)
    return text


@pytest.fixture(params=range(1, 10))
def cells(request):
    [path] = FOLDER.glob(f"0{request.param}_*.ipynb")
    return nbformat.read(path, as_version=4).cells


def outputs(cells):
    return [output for cell in cells for output in cell.get("outputs", ())]


def text_of(output):
    return output.get("text") or output.data["text/plain"]


def test_a_lesson_shows_an_explorer_a_figure_and_a_check_that_can_fail(cells):
    pictures = [text_of(output) for output in outputs(cells) if "image/png" in output.get("data", ())]
    assert any(title.startswith("<A picture of the explorer>") for title in pictures)
    assert any(title.startswith("<Figure") for title in pictures)
    [at] = [index for index, cell in enumerate(cells) if "solution" in cell.metadata.get("tags", ())]
    attempt, solution = map(text_of, outputs(cells[at - 1 : at + 1]))
    assert "Not yet" in attempt
    # Both stay in view while the solution is folded.
    assert solution == "'Correct.'"
    assert cells[at].metadata["jupyter"]["source_hidden"]
    assert cells[at].source.splitlines()[0] == "# Solution. Click to unfold it."


def test_every_output_is_compared_and_none_holds_noise(cells):
    assert not any("nbval" in f"{cell.source} {cell.metadata}".lower() for cell in cells)
    assert not any(
        output.output_type == "error" or output.get("name") == "stderr" for output in outputs(cells)
    )
    for text in map(text_of, outputs(cells)):
        assert not re.search(r"\d ?(ms|s)\b|\d×|\d%\||faster|slower", sanitized(text))


def test_links_lead_somewhere(cells):
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([^)#]+)", prose)
    assert links
    assert [link for link in links if not (FOLDER / link).exists()] == []


def test_make_lab_serves_the_manual_that_the_lessons_link_to(monkeypatch):
    monkeypatch.chdir(FOLDER.parent)
    [line] = re.findall(r"jupyter lab (.+) \$\(ARGS\)", Path("Makefile").read_text(encoding="utf-8"))
    server = ServerApp()
    server.parse_command_line(line.split())
    assert "root_dir" in server.config.ServerApp  # Or it would be the folder of the notebook.
    assert Path(server.root_dir, "docs").is_dir()


def test_only_timings_are_hidden():
    assert sanitized("1,204.5 ms, 1.20×, verdict: faster") == sanitized("3.1 ms, 0.97×, verdict: slower")
    kept = "model.layers.29 reused, Block × 30, 28.3M, graphs: 1, matches eager: True, verdict: None"
    assert sanitized(kept) == kept
