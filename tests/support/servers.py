"""A Prefect server and torchrun's launchers, on loopback."""

import socket
from contextlib import ExitStack, contextmanager, suppress

import psutil

from .processes import Command


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def shared_prefect():
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from milepost.flows.server import prefect_server

    with ExitStack() as stack:
        url = stack.enter_context(prefect_server())
        # Only the tests that ask for the server are pointed at it.
        stack.enter_context(temporary_settings(restore_defaults={PREFECT_API_URL}))
        yield url


@contextmanager
def launchers(folder, environments, *arguments, plain=False):
    """Runs a command under one launcher for each environment, as if each were a machine. `plain` is torch's own."""
    launcher, program = (["torchrun", "--no-python"], ["milepost"]) if plain else (["milepost", "torchrun"], [])
    launcher += ["--nnodes", len(environments), "--master-addr", "127.0.0.1", "--master-port", free_port()]
    commands = [
        Command([*launcher, "--node-rank", node, *program, *arguments], folder / str(node), environment)
        for node, environment in enumerate(environments)
    ]
    try:
        yield commands
    finally:
        for command in commands:
            with suppress(psutil.NoSuchProcess):  # torchrun's children have process groups of their own.
                for child in command.children() if command.process.poll() is None else ():
                    child.kill()
            command.kill()
