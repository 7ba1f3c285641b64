"""The manual's examples. Those of one page run in order, and share their variables."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "docs/any-model.md",
    "docs/attention.md",
    "docs/checkpoints.md",
    "docs/context-parallel.md",
    "docs/experts.md",
    "docs/flax.md",
    "docs/formats.md",
    "docs/frozen.md",
    "docs/fused.md",
    "docs/layers.md",
    "docs/loss.md",
    "docs/recipes.md",
    "docs/sharding.md",
    "docs/state.md",
    "docs/transformer-engine.md",
]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_print_what_the_page_shows(page, capsys):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))
    assert blocks

    variables = {"__name__": "example"}
    for block in blocks:
        # Blank lines in front make a traceback's line numbers those of the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, ROOT / page, "exec"), variables)
        assert capsys.readouterr().out in text[block.end() :]


def test_every_page_can_be_reached():
    """Links among the pages are checked by `make docs`."""
    pages = {str(path.relative_to(ROOT / "docs")) for path in (ROOT / "docs").rglob("*.md")}
    assert set(re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text())) == pages

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    linked = set(re.findall(r"\]\(docs/([^)#]+)", readme))
    manual = {page for page in pages if "/" not in page} - {"index.md", "api.md"}
    assert manual <= linked <= pages
