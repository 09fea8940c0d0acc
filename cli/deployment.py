"""Commands that hand runs to Prefect."""

import shlex
import sys

from .. import api
from ..core.config.loading import parse_overrides
from ..core.errors import BadInputError
from ..core.text import counted
from .options import Json, Set, Switch, Target
from .output import say, show_json


def serve(*, port: int = 4200) -> None:
    """Run a Prefect server with a password, Milepost's deployments and a worker, until Ctrl-C.

    Args:
        port: On 127.0.0.1. With PREFECT_API_URL set, that server is used instead.
    """
    api.serve(port, on_ready=_announce)
    say("Stopped. Schedules are kept, and go on at the next `milepost serve`.")


def _announce(serving: api.Serving) -> None:
    say(f"Milepost is serving. The Prefect UI is at {serving.ui_url}")
    export = f"export PREFECT_API_URL={shlex.quote(serving.api_url)}"
    if serving.password_file:  # The password itself is never printed, since this output may be a service's log.
        show_password = f"cat {shlex.quote(serving.password_file)}"
        say(f"Log in with the whole line that this prints: {show_password}")
        export += f' PREFECT_API_AUTH_STRING="$({show_password})"'
    elif serving.own_server:
        say("Log in with the value of PREFECT_SERVER_API_AUTH_STRING.")
        export += ' PREFECT_API_AUTH_STRING="$PREFECT_SERVER_API_AUTH_STRING"'
    say(f"\nIn another terminal:\n  {export}")
    say('  prefect deployment run pretrain/run -p target="$PWD/config.yaml"')
    say("or, to train a slice every half hour until the run is complete:")
    say("  milepost schedule config.yaml --every 30m\n\nCtrl-C lets running chunks commit, then stops.")
    sys.stdout.flush()


def schedule(
    target: Target,
    /,
    *,
    every: str | None = None,
    cron: str | None = None,
    timezone: str | None = None,
    time_limit: str | None = None,
    stop_after_chunks: int | None = None,
    off: Switch = False,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Have Prefect continue a run, a slice at a time, until it is complete.

    Args:
        every: Time between ticks, from now on. The default is 30m.
        cron: When to tick, as in '0 22 * * *'.
        timezone: For --cron, as in Europe/Paris. The default is UTC.
        time_limit: For each tick. The default is 90% of the time between ticks, and at least 5m.
        stop_after_chunks: End each tick after this many chunks.
        off: Switch the run's schedule off.
    """
    overrides = parse_overrides(settings or ())
    if not off:
        found = api.schedule(
            target,
            overrides,
            every=every,
            cron=cron,
            timezone=timezone,
            time_limit=time_limit,
            stop_after_chunks=stop_after_chunks,
        )
    elif any(option is not None for option in (every, cron, timezone, time_limit, stop_after_chunks)):
        raise BadInputError("--off was given with options for a schedule.", "Give one or the other.")
    else:
        found = api.unschedule(target, overrides)
    if as_json:
        show_json(found)
    elif off:
        say(f"The schedule of {found.run} is off. A tick that is training goes on to its bound.")
    elif found.complete:
        say(f"{found.run} is complete, so it needs no schedule. To train on, make it longer with `prepare --amend`.")
    else:
        _describe(found, timezone or "UTC")


def _describe(found: api.Schedule, timezone: str) -> None:
    when = f"now and every {found.every}" if found.every else f"at '{found.cron}' ({timezone})"
    bounds = []
    if found.time_limit:
        bounds.append(found.time_limit)
    if found.stop_after_chunks:
        bounds.append(counted(found.stop_after_chunks, "chunk"))
    say(f"{found.run} continues {when}, for up to {' or '.join(bounds)} each time.")
    if found.paused:
        say(
            f"It is paused, so ticks leave it alone until: milepost train {shlex.quote(found.run)} --stop-after-steps 1"
        )
    if not found.worker_online:
        say("No worker is online. Start one with: milepost serve")
