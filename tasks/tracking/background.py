"""Work for reporters, kept off the thread that drives training."""

import contextvars
import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

_FAILING_SECONDS = 2


class Background:
    """Calls `work` whenever it is woken, and after each `idle_seconds`. Wake-ups that come meanwhile count as one.

    So `work` must catch up from wherever it is, which also makes a failed call harmless.
    """

    def __init__(
        self, name: str, work: Callable[[], None], idle_seconds: float, then: Callable[[], None] | None = None
    ) -> None:
        self._name, self._work, self._idle_seconds, self._then = name, work, idle_seconds, then
        self._woken, self._ending, self._failing = threading.Event(), False, False
        self._woken.set()
        # Prefect's settings and the flow run travel in the context.
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._run], daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def end(self) -> None:
        """Asks for one last call."""
        self._ending = True
        self.wake()

    def join(self, seconds: float) -> None:
        """Waits only briefly for work that is failing already."""
        self._thread.join(max(0, min(seconds, _FAILING_SECONDS) if self._failing else seconds))

    def _run(self) -> None:
        last = False
        while not last:
            self._woken.wait(self._idle_seconds)
            self._woken.clear()
            last = self._ending
            self._attempt(self._work)
        if self._then:
            self._attempt(self._then)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
            self._failing = False
        except Exception as error:
            if not self._failing:
                log.warning("%s is not up to date, and training goes on. %s", self._name, str(error) or repr(error))
            self._failing = True
