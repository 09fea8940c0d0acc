"""Follows docs/tutorial/first-run.md as a newcomer would, on other text."""

import re
import shlex
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from support.processes import Command

PAGE = (Path(__file__).parents[1] / "docs/tutorial/first-run.md").read_text()


def shape_of(line):
    """Figures, paths and the host's name differ from one machine and text to the next."""
    line = re.sub(r"^\d\d:\d\d:\d\d ", "", line)
    line = re.sub(r"(\d) on [\w.-]+", r"\1", re.sub(r" /\S+:", " PATH:", line))
    return re.sub(r"\d([\d,.hms]|e-)*[kM]?( [kMGT]?B)?", "N", line)


@pytest.mark.timeout(900)  # It starts ten programs, one after another.
def test_the_commands_of_the_first_page_print_what_it_shows(start, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/reference.txt").write_text("\n\n".join(topics.values()))
    for name, content in re.findall(r"(?s)Save [\w ]+ as `(\S+)`:\n\n```\w+\n(.*?)```", PAGE):
        (tmp_path / name).write_text(content)
    steps = re.findall(r"(?m)^\$ milepost (.*)\n((?:(?!\$ |```).*\n)*)", PAGE)
    commands = [line.split()[0] for line, _ in steps]
    assert commands == ["init", "plan", "train", "status", "train", "sample", "train", "chat", "export"]
    for line, output in steps:
        command, shown = start(*shlex.split(line), cwd=tmp_path), output.splitlines()
        if shown[-1] == "Killed":
            shown.pop()
            command.await_log("Step 50 has validation loss")
            command.kill()
        else:
            assert command.result().code == 0, command.log
        if line.startswith("sample"):
            assert command.log.startswith("The city")
        else:
            printed = {shape_of(each).partition("; it had")[0].rstrip(".") for each in command.log.splitlines()}
            assert {shape_of(each).rstrip(".") for each in shown} - printed == set(), command.log
    [(code, answer)] = re.findall(r"(?s)```python\n(.*?)```\n\n```text\n(.*?)```", PAGE)
    result = Command([sys.executable, "-c", code], tmp_path / "python", cwd=tmp_path).result()
    assert result.out.strip() == answer.strip(), result.err
