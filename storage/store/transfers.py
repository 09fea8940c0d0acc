"""Runs several transfers at once, in bounded memory.

One request at a time would leave most of a link unused. `Executor.map` is no help, because it takes all its input at
once, and here that input may be a whole checkpoint. These functions take an item only when there is room for it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

SMALL_FILES_AT_ONCE = 8
"""For ledger entries, metrics and listings, whose time is all latency."""
LARGE_FILES_AT_ONCE = 4
"""For files of tensors, each of which is held in memory while it moves."""


def overlapped(transfer: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> Iterator[Result]:
    """Like `map`, with up to `at_once` calls running in threads. None is still running when this ends or raises."""
    with ThreadPoolExecutor(at_once) as pool:
        in_flight: deque[Future[Result]] = deque()
        for item in items:
            in_flight.append(pool.submit(transfer, item))
            if len(in_flight) == at_once:
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Prefetches the next item in a thread while the caller uses the current one. No item may be None."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = pool.submit(next, items, None)
            yield item
