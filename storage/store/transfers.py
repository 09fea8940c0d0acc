"""Several transfers at once, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def overlapped(transfer: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> Iterator[Result]:
    """Works as `map` does, with up to `at_once` calls under way. None is still running when this ends or raises."""
    with ThreadPoolExecutor(at_once) as pool:
        under_way: deque[Future[Result]] = deque()
        for item in items:
            under_way.append(pool.submit(transfer, item))
            if len(under_way) == at_once:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, none of which is None. The next is made in a thread while the caller uses this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
