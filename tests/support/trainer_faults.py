"""The test's side of faults/sitecustomize.py."""

import json
from pathlib import Path

from .processes import wait_until


class Fault:
    def __init__(self, tmp_path, kind, **options):
        self._folder = tmp_path / "fault"
        self._folder.mkdir()
        self.env = {
            "PYTHONPATH": str(Path(__file__).parent / "faults"),
            "TRAINER_FAULT": json.dumps({"kind": kind, "folder": str(self._folder), **options}),
        }

    def install(self, monkeypatch):
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self

    @property
    def strikes(self):
        return len(list(self._folder.glob("struck-*")))

    @property
    def fetched(self):
        return (self._folder / "fetched").read_text().split()

    def await_strike(self, command):
        wait_until(lambda: self.strikes or command.process.poll() is not None)
        assert self.strikes, command.log

    def go(self):
        (self._folder / "go").touch()
