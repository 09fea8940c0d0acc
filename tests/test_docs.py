import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/**/*.md"))


@pytest.mark.slow
def test_the_config_reference_is_current():
    page = runpy.run_path(ROOT / "scripts/config_reference.py")["page"]()
    assert (ROOT / "docs/reference/config.md").read_text() == page, "run scripts/config_reference.py"
    assert re.findall(r"(?m)^\| (`.*`) \|.*\|(?:  | One of [^.]*\. )\|$", page) == [], (
        "every setting needs a description"
    )


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [title.lower().replace(" ", "-").replace("`", "").replace(",", "") for title in titles]


@pytest.mark.parametrize("contents", [ROOT / "README.md", ROOT / "docs/index.md"], ids=lambda page: page.name)
def test_the_table_of_pages_lists_every_page(contents):
    listed = {(contents.parent / path).resolve() for path in re.findall(r"\]\(([^)#]+)\)", contents.read_text())}
    assert [page for page in PAGES if page.resolve() not in listed] == [ROOT / "docs/index.md"]


def test_each_fault_names_tests_that_exist():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    last_cells = re.findall(r"\| (`[^|]*`) \|\n", (ROOT / "docs/reference/faults.md").read_text())
    names = re.findall(r"`(\w+)`", "".join(last_cells))
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"(def test_\w*|\n){name}", tests)] == []
