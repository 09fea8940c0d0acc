"""The `milepost` command: lists the subcommands, and turns errors into messages and exit codes."""

import gc
import importlib.metadata
import os
import sys
from collections.abc import Callable

from cyclopts import App, CycloptsError, Group, Parameter

from ..core.errors import EXIT_RUN_AGAIN, BadInputError, MilepostError
from . import deployment, diagnosis, exchange, first_steps, inspection, models, repair, run_control, sweeps, training
from .output import set_up_logging, show_error, survive_closed_pipes

# At Python's default of 700 allocations, collecting garbage takes a sixth of the time of importing Prefect.
_GC_THRESHOLD = 50_000

app = App(
    name="milepost",
    help="Pretrain language models on machines that can vanish.",
    version=lambda: importlib.metadata.version("milepost"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: dict[str, list[Callable[..., int | None]]] = {
    "Train": [training.demo, first_steps.init, first_steps.plan, training.prepare, training.train, training.torchrun],
    "Choose settings": [sweeps.sweep, sweeps.predict],
    "Run from Prefect": [deployment.serve, deployment.schedule],
    "Look": [inspection.status, inspection.metrics, inspection.batch, diagnosis.diagnose, inspection.report],
    "Look after": [run_control.list_, run_control.pause, run_control.prune, run_control.delete],
    "Use": [models.evaluate, models.sample, models.chat],
    "Bring in and take out": [exchange.import_, exchange.branch, exchange.export],
    "Trust": [repair.verify, repair.rollback, repair.drill],
}
for title, commands in _COMMANDS.items():
    group = Group.create_ordered(title)
    for place, command in enumerate(commands):
        app.command(command, group=group, sort_key=place)
app["--help"].group = app["--version"].group = Group.create_ordered("Help")


def run(arguments: list[str]) -> int:
    """Runs one command, and returns its exit code."""
    set_up_logging()
    try:
        return int(app(arguments, exit_on_error=False) or 0)
    except CycloptsError:
        return BadInputError.exit_code  # cyclopts has printed its own message.
    except MilepostError as error:
        show_error(error)
        return error.exit_code


def main() -> None:
    survive_closed_pipes()
    # Prefect reads these when it is imported. Its lines would repeat ours, with tracebacks for expected errors.
    os.environ.setdefault("DO_NOT_TRACK", "1")
    if sys.argv[1:2] != ["serve"]:  # A worker has no log but Prefect's.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    gc.set_threshold(_GC_THRESHOLD)
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("Stopped at once.", file=sys.stderr, flush=True)
        os._exit(EXIT_RUN_AGAIN)
    sys.exit(code)


if __name__ == "__main__":
    main()
