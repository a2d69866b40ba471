"""The manual's examples run, its links lead somewhere, and it names the whole API."""

import re
from pathlib import Path

import pytest

import compile_explorer as ce
from tests.forked import run_script

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
_CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Blocks marked `py` are fragments, and do not run."""
    return "\n".join(code for language, code in _CODE.findall(text(page)) if language == "python")


def anchors(page):
    titles = re.findall(r"^#+ (.+)", _CODE.sub("", text(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples(page)])
@pytest.mark.slow
def test_a_pages_examples_run_from_top_to_bottom(name, tmp_path):
    (tmp_path / "examples.py").write_text(examples(PAGES[name]), encoding="utf-8")
    assert run_script(tmp_path / "examples.py") == 0


@pytest.mark.parametrize("name", [*PAGES, "CONTRIBUTING.md"])
def test_links_lead_somewhere(name):
    page = PAGES.get(name, ROOT / name)
    prose = re.sub(r"`[^`\n]+`", "", _CODE.sub("", text(page)))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("name", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_source_files_that_a_guide_names_exist(name):
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|js))`", text(ROOT / name))
    assert paths
    assert [path for path in paths if not (ROOT / "compile_explorer" / path).exists()] == []


def test_every_public_name_and_every_page_is_listed():
    assert [name for name in ce.__all__ if f"ce.{name}" not in text(PAGES["api.md"])] == []
    assert [name for name in PAGES if f"docs/{name}" not in text(PAGES["README.md"])] == ["README.md"]
