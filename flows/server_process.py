"""The child process that runs a temporary Prefect server, on the socket that its parent gives it.

It exits when its parent dies, so that a killed command leaves no server behind.
"""

import asyncio
import fcntl
import os
import socket
import sys
from contextlib import suppress

from ..core.processes import die_with_parent

_START_POLL_SECONDS = 0.05
"""A command waits for this start, so it is watched closely."""
_PARENT_POLL_SECONDS = 1


async def serve(listener: socket.socket) -> None:
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    parent = os.getppid()
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    app = create_app(ephemeral="MILEPOST_WHOLE_SERVER" not in os.environ, final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))
    # Two servers that start at once would both migrate the database.
    with open(home / "milepost-start.lock", "w") as lock:
        with suppress(OSError):  # Some network mounts have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started and not serving.done():
            await asyncio.sleep(_START_POLL_SECONDS)
    while not serving.done() and os.getppid() == parent:
        await asyncio.wait([serving], timeout=_PARENT_POLL_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    die_with_parent()
    asyncio.run(serve(socket.socket(fileno=int(sys.argv[1]))))
