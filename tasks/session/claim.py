"""Takes the claim on a run, and keeps its heartbeat going."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ...core.config import Config
from ...core.errors import BadInputError, BusyError, MilepostError
from ...storage.run import layout, liveness
from ...storage.run.ledger import Head
from ...storage.run.liveness import Beat
from ...storage.run.state import Claim, RunState
from ...storage.run.writer import Writer
from ...storage.store import Store, seal

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5


def require_free(store: Store, head: Head, raise_if_stopped: Callable[[], None]) -> None:
    """Watches the holder, if there is one, until it either beats or has been silent long enough."""
    if not head.state or not (holder := head.state.claim) or (exists := liveness.process_exists(holder)) is False:
        return
    first_beat, announced = liveness.last_beat(store, holder), False
    while (silence := liveness.silence(store, head, holder)) < liveness.SILENCE_SECONDS:
        beating = (exists and silence < 3 * liveness.BEAT_SECONDS) or liveness.last_beat(store, holder) != first_beat
        if beating or store.age(layout.entry_path(head.next_slot)) is not None:
            raise BusyError(
                f"{store.url} is in use by process {holder.pid} on {holder.host}.",
                "Leave it running, or stop it from here with --take-over.",
            )
        if not announced and (announced := silence > 2 * liveness.BEAT_SECONDS):
            log.info(
                "%s has gone silent. Taking over in %.0f s, unless it answers.",
                holder.host,
                liveness.SILENCE_SECONDS - silence,
            )
        raise_if_stopped()
        time.sleep(_WATCH_SECONDS)


def claim(store: Store, head: Head, config: Config, state: RunState) -> Writer:
    """Raises FencedError if the ledger has moved on since `head`."""
    writer = Writer(store, head)
    if not config.hardware.only_writer and not store.creates_exclusively(f"{layout.HEARTBEATS}/{writer.token}.probe"):
        raise BadInputError(
            f"{store.url} ignores create-if-absent, so two processes could fork a run in it.",
            "Use another store, or set hardware.only_writer: true and see to it yourself that only one ever runs.",
        )
    notes = [f"{layout.entry_path(slot)} is damaged, and is passed over." for slot in head.unreadable]
    if holder := state.claim:
        state, note = _after_unclean_stop(store, state, holder)
        notes.append(note)
    writer.append("claim", state.replace(claim=liveness.claim_for(writer.token)), " ".join(notes))
    for note in notes:
        log.warning("%s", note)
    return writer


def _after_unclean_stop(store: Store, state: RunState, holder: Claim) -> tuple[RunState, str]:
    beat = liveness.last_beat(store, holder)
    lost = beat if beat and beat.step > state.step else None
    note = f"Process {holder.pid} on {holder.host} did not release the run. Continuing from step {state.step}"
    time_spent = state.time.plus(redone=lost.uncommitted_seconds if lost else 0)
    state = state.replace(unclean_stops=state.unclean_stops + 1, time=time_spent)
    return state, note + (f"; it had reached step {lost.step}." if lost else ".")


def clean_up(writer: Writer) -> None:
    """Deletes what earlier holders of this run left behind."""
    store = writer.store
    store.discard_partial_writes()
    for name in filter(layout.HEARTBEAT_NAME.fullmatch, store.names(layout.HEARTBEATS)):
        if not name.startswith(writer.token):
            store.delete(f"{layout.HEARTBEATS}/{name}")
    writer.sweep()


class Heartbeat:
    """Also watches the next slot, so that a holder that was taken over stops without finishing its chunk."""

    def __init__(self, writer: Writer, progress: Callable[[], tuple[int, float]]) -> None:
        self.fenced = False
        self._writer, self._progress = writer, progress
        # A missed beat is not worth retrying: the next one is due soon.
        self._store = Store(writer.store.url, writer.store.backend, patience=0)
        self._path = layout.heartbeat_path(writer.token)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="milepost-heartbeat", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(liveness.BEAT_SECONDS)
        with suppress(MilepostError):
            self._store.delete(self._path)

    def _beat(self) -> None:
        count = 0
        while not self.fenced and not self._ended.wait(liveness.BEAT_SECONDS):
            step, seconds = self._progress()
            with suppress(MilepostError):
                self._store.write(
                    self._path, seal(Beat(count=(count := count + 1), step=step, uncommitted_seconds=seconds))
                )
                self.fenced = self._writer.is_fenced(self._store)
