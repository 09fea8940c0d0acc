"""Makes a function one of the pipeline's Prefect tasks, and hands work to the flow's task runner.

Prefect only shows the tasks: their names, states and logs. It neither caches nor retries them, since each task finds
its finished work in the run's store.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, cast

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.states import Completed
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import quote

from ..runtime.setup.checks import Setup
from ..storage.run.state import RunState

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Work = TypeVar("Work")

SUBMITTED_TO_A_CLUSTER = 256
"""A cluster is kept busy with this many tasks at once."""
_POLL_SECONDS = 0.5

recent_task_runs: ContextVar[deque[str] | None] = ContextVar("recent_task_runs", default=None)
"""A temporary server collects their ids here, and is kept up until it has recorded them."""


class _Task(Task[Parameters, Result]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Prefect searches every argument for futures, which takes long in records as large as these.
        quoted = [quote(arg) if isinstance(arg, Setup | RunState) else arg for arg in args]
        return super().__call__(*quoted, **kwargs)


def _note_task_run(context: TaskRunContext) -> None:
    # A cluster is sent a task's own code with all that it names, and a context variable cannot be pickled.
    recent = recent_task_runs.get()
    if recent is not None:
        recent.append(str(context.task_run.id))


def result_of(returned: Result) -> Result:
    """A task that is Reused returns its state. Prefect unwraps that for another task, but not for the flow."""
    return cast(Result, returned.result()) if isinstance(returned, State) else returned


def pipeline_task(
    name: str, run_name: str | None = None
) -> Callable[[Callable[Parameters, Result]], Task[Parameters, Result]]:
    """A result with `reused` set ends in the state Reused, so that the UI shows what was not done again.

    A result with a `run_name` renames its task run, as a chunk does that ended before its last step.
    """

    def decorate(function: Callable[Parameters, Result]) -> Task[Parameters, Result]:
        @functools.wraps(function)
        def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
            context = TaskRunContext.get()
            if context:
                _note_task_run(context)
            result = function(*args, **kwargs)
            if context:
                context.task_run.name = getattr(result, "run_name", context.task_run.name)
            if getattr(result, "reused", False):
                return Completed(name="Reused", message="Found in the store.", data=result)
            return result

        return _Task(run, name=name, task_run_name=run_name or name, cache_policy=NO_CACHE, persist_result=False)

    return decorate


def has_a_cluster() -> bool:
    context = FlowRunContext.get()
    return context is not None and not isinstance(context.task_runner, ThreadPoolTaskRunner)


def submit(task: Task[Any, int], *arguments: Any) -> Any:
    """Returns the task's future."""
    # Prefect sends a cluster the calling task's parameters too, which cannot leave this process.
    caller = TaskRunContext.get()
    with caller.model_copy(update={"parameters": {}}) if caller else nullcontext():
        return task.submit(*arguments)


def await_in_order(
    submitted: Iterable[tuple[Work, Any]],
    at_once: int,
    while_waiting: Callable[[], None],
    on_result: Callable[[Work, int], None],
    on_abandoned: Callable[[Work], None] = lambda _: None,
) -> None:
    """Keeps up to `at_once` tasks running. `submitted` is lazy, and starts each task as it yields its future.

    After an error, the tasks that are left are cancelled or waited for, so that none outlives the call.
    """
    waiting: deque[tuple[Work, Any]] = deque()

    def finish_oldest() -> None:
        work, future = waiting[0]
        while (result := _result_if_ready(future)) is None:
            while_waiting()
        waiting.popleft()
        on_result(work, result)

    try:
        for started in submitted:
            waiting.append(started)
            if len(waiting) >= at_once:
                finish_oldest()
        while waiting:
            finish_oldest()
    finally:
        for _, future in reversed(waiting):
            if has_a_cluster() and hasattr(future.wrapped_future, "cancel"):
                future.wrapped_future.cancel()
        for work, future in waiting:
            future.wait()
            on_abandoned(work)


def _result_if_ready(future: Any) -> int | None:
    asked = time.monotonic()
    try:
        return int(future.result(timeout=_POLL_SECONDS))
    except TimeoutError:
        if time.monotonic() - asked < _POLL_SECONDS / 2:  # the task's own error, and not the end of our wait
            raise
        return None
