"""Hooks for MkDocs, which mkdocs.yml names.

The pages are written to be read in the repository too, and the source is laid out for setuptools. These hooks adapt
both for the site: they show mkdocstrings where `milepost.api` is, and bring in the changelog from outside docs/.
"""

import tempfile
import tomllib
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
VIEW = tempfile.TemporaryDirectory()


@event_priority(100)  # before mkdocstrings reads its settings
def on_config(config: MkDocsConfig) -> None:
    """mkdocstrings does not follow package-dir in pyproject.toml, so it gets links to the folders under one name."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        link = Path(VIEW.name, *package.split("."))
        link.parent.mkdir(exist_ok=True)
        if not link.exists():  # `mkdocs serve` comes here again after each edit.
            link.symlink_to(ROOT / folder)
    config.plugins["mkdocstrings"].config.handlers["python"]["paths"] = [VIEW.name]


def on_files(files: Files, config: MkDocsConfig) -> None:
    changelog = (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changelog))


def on_page_markdown(markdown: str, **_: object) -> str:
    # In the site, the changelog is one folder nearer than in the repository.
    markdown = markdown.replace("../CHANGELOG.md", "changelog.md")
    # GitHub needs a bar escaped in code inside a table, and MkDocs would show the backslash.
    return markdown.replace("\\|", "|")
