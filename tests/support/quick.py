"""Runs the real tasks in one process, with no Prefect engine and no child process, for tests that need many runs."""

import inspect
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from prefect import Task
from prefect.utilities.annotations import quote

from milepost.core.records import StepRow
from milepost.flows import pipeline
from milepost.runtime.trainer.protocol import Load, Uploaded
from milepost.runtime.trainer.worker import Worker


class LocalTrainer:
    def __init__(self, _config, should_halt=lambda: False, on_report=None):
        self._should_halt, self._on_report = should_halt, on_report
        self._worker = None

    def start(self):
        pass

    def close(self, is_idle=True):
        if self._worker:  # A thread cannot be killed, as the real trainer is.
            self._worker._uploader.wait()
        self._worker = None

    def ask(self, request):
        self._worker = self._worker or Worker(self._receive)
        if isinstance(request, Load) and not self._should_halt():
            self._worker.halted.clear()
        return self._worker.handle(request)

    def _receive(self, message):
        if isinstance(message, StepRow | Uploaded):
            self._on_report(message)
        if self._should_halt():
            self._worker.halted.set()


def _call(task, *arguments, wait_for=None):
    return inspect.unwrap(task.fn)(*(each.unwrap() if isinstance(each, quote) else each for each in arguments))


def _submit(task, *arguments):
    future = Future()
    try:
        future.set_result(_call(task, *arguments))
    except Exception as error:
        future.set_exception(error)
    return SimpleNamespace(result=future.result, wait=lambda: None)


def _launch(session):
    (pipeline.prepare_data if session.request.purpose == "prepare" else pipeline.train)(session)


@contextmanager
def without_prefect():
    with (
        patch.object(Task, "__call__", _call),
        patch.object(Task, "submit", _submit),
        patch("milepost.flows.pipeline.launch", _launch),
        patch("milepost.flows.staging.launch_stages", lambda driver, _: driver.run()),
        patch("milepost.flows.launch.shared_prefect_server", nullcontext),
    ):
        yield


@contextmanager
def in_one_process():
    with without_prefect(), patch("milepost.runtime.session.trainer_proxy.TrainerClient", LocalTrainer):
        yield
