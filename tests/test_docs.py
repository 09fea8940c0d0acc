import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_config_reference_is_current():
    page = runpy.run_path(ROOT / "scripts/config_reference.py")["page"]()
    assert (ROOT / "docs/reference/config.md").read_text() == page, "run scripts/config_reference.py"
    assert re.findall(r"(?m)^\| (`.*`) \|.*\|(?:  | One of [^.]*\. )\|$", page) == [], (
        "every setting needs a description"
    )


@pytest.mark.parametrize(
    "page", sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", (page.parent / path).read_text())
            assert anchor in [title.lower().replace(" ", "-").replace("`", "").replace(",", "") for title in titles]


def test_each_fault_names_tests_that_exist():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    last_cells = re.findall(r"\| (`[^|]*`) \|\n", (ROOT / "docs/reference/faults.md").read_text())
    names = re.findall(r"`(\w+)`", "".join(last_cells))
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"(def test_\w*|\n){name}", tests)] == []
