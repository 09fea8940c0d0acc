"""Lets runs that prepare in one store at the same time divide the work.

A lease is a small object in the store that names the run which is tokenizing an assignment. Its holder rewrites it
regularly, and another run may take it once it is stale. A lease only saves effort: where two runs do the same
assignment after all, they publish the same tokens.
"""

import os
import time

from ...storage.store import Store, digest_of, open_store

LEASE_SECONDS = 60.0
"""A lease that has not been renewed for this long is taken to be a dead run's."""
LENT_MARK = "leases/lent"
"""Marks a store whose tokens another run uses. Release 0.2.0 wrote `leases/shared`, but so did a sweep's own arms."""
SCRATCH_VARIABLE = "MILEPOST_SCRATCH_LEASES"
"""A run that is thrown away, as a drill's are, keeps its leases at this URL. So it marks nobody's tokens as shared."""

_RELEASED = b"released"
# Several renewals fit in a lease's life, so that one late renewal does not lose it.
_RENEWALS_PER_LEASE = 3


def mark_as_shared(data: Store) -> None:
    """The store may be another run's own. Once it has leases, deleting or pruning that run leaves it alone."""
    store = _store_of_leases(data)
    if store.age(LENT_MARK) is None:
        store.write(LENT_MARK, _RELEASED)


def _store_of_leases(data: Store) -> Store:
    scratch = os.environ.get(SCRATCH_VARIABLE)
    return open_store(scratch, data.retry_seconds) if scratch else data


class Leases:
    def __init__(self, data: Store, run: str) -> None:
        self._data = _store_of_leases(data)
        self._ours = digest_of(run).encode()  # so that a run takes back at once what it held when it was killed
        self._renewed: dict[str, float] = {}
        self._seen_released: set[str] = set()

    def take(self, key: str) -> bool:
        """Tries to take a lease. After False, look in the store for the result before asking again."""
        path = f"leases/{key}"
        holder = self._data.create(path, self._ours)
        if holder == _RELEASED and key not in self._seen_released:
            self._seen_released.add(key)
            return False
        if holder not in (self._ours, _RELEASED) and (self._data.age(path) or 0) < LEASE_SECONDS:
            return False
        self._renew(key)
        return True

    def keep(self) -> None:
        """Renews the leases that are due."""
        for key, renewed in self._renewed.items():
            if time.monotonic() - renewed > LEASE_SECONDS / _RENEWALS_PER_LEASE:
                self._renew(key)

    def release(self, key: str) -> None:
        del self._renewed[key]
        self._data.write(f"leases/{key}", _RELEASED)

    def _renew(self, key: str) -> None:
        self._data.write(f"leases/{key}", self._ours)
        self._renewed[key] = time.monotonic()
