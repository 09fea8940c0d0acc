"""Real processes, and waiting on conditions."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


def wait_until(condition, seconds=180, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting after {seconds} s\n{explain()}"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


class Command:
    """A program of this environment, in a process group of its own."""

    def __init__(self, arguments, log, env=None, cwd=None):
        program, *rest = map(str, arguments)
        scripts = Path(sys.executable).parent
        self._out, self._err = Path(f"{log}.out"), Path(f"{log}.err")
        environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"} | (env or {})
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                [program, *rest],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={name: value for name, value in environment.items() if value is not None},
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._out.read_text() + self._err.read_text()

    def await_log(self, text, count=1, seconds=180):
        def seen():
            ended = self.process.poll() is not None
            found = self.log.count(text) >= count
            assert found or not ended, f"it ended without printing {text!r}:\n{self.log}"
            return found

        wait_until(seen, seconds, explain=lambda: self.log)

    def children(self):
        return psutil.Process(self.pid).children(recursive=True)

    def trainers(self):
        def found():
            with suppress(psutil.NoSuchProcess):
                return [child for child in self.children() if "milepost.runtime.trainer.process" in child.cmdline()]

        return wait_until(found)

    def signal(self, number, group=False):
        (os.killpg if group else os.kill)(self.pid, number)

    def result(self, seconds=400):
        wait_until(lambda: self.process.poll() is not None, seconds, explain=lambda: self.log)
        return Result(self.process.returncode, self._out.read_text(), self._err.read_text())

    def kill(self):
        if self.process.poll() is None:
            self.signal(signal.SIGKILL, group=True)
            self.process.wait()
