import secrets
from contextlib import suppress

import psutil
import pytest

from support.flow_runs import local_trainer
from support.processes import Command


@pytest.fixture
def engine(prefect):
    """Prefect's real engine and server, with the trainer in this process."""
    with local_trainer():
        yield


@pytest.fixture
def run(tmp_path):
    """With a name of its own, since the tests share a server."""
    return str(tmp_path / f"Run_{secrets.token_hex(4)}")


@pytest.fixture
def spawn(tmp_path):
    """Starts any command, and ends it and its descendants after the test."""
    commands = []

    def call(*arguments, **options):
        commands.append(Command(arguments, tmp_path / f"spawned-{len(commands)}", **options))
        return commands[-1]

    yield call
    for command in commands:
        with suppress(psutil.NoSuchProcess):
            for process in command.children() if command.process.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        command.kill()
