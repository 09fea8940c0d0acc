"""Claims a run, keeps the claim's heartbeat going, and releases it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ...core.config import Config
from ...core.errors import BadInputError, BusyError, MilepostError
from ...core.records import Machine, StepRow
from ...storage.run import control, layout, liveness
from ...storage.run.checkpoints import Saved, complete_upload
from ...storage.run.goodput import with_lost_work
from ...storage.run.history import with_vitals
from ...storage.run.ledger import Head, open_run, read_head, require_unused
from ...storage.run.liveness import Beat
from ...storage.run.spending import spent
from ...storage.run.state import Claim, RunState
from ...storage.run.status import Status, released_status, status_of
from ...storage.run.vitals import afresh
from ...storage.run.writer import Writer
from ...storage.store import Store, seal
from ..setup.checks import require_no_checkpoint

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5


def require_free(
    store: Store,
    head: Head,
    raise_if_stopped: Callable[[], None] = lambda: None,
    remedy: str = "Leave it running, or stop it from here with --take-over.",
) -> None:
    """Watches the holder, if there is one, until it either beats or has been silent long enough."""
    if not head.state or not (holder := head.state.claim) or (exists := liveness.process_exists(holder)) is False:
        return
    first_beat, announced = liveness.last_beat(store, holder), False
    while (silence := liveness.silence(store, head, holder)) < liveness.SILENCE_SECONDS:
        beating = (exists and silence < 3 * liveness.BEAT_SECONDS) or liveness.last_beat(store, holder) != first_beat
        if beating or store.age(layout.entry_path(head.next_slot)) is not None:
            raise BusyError(f"{store.url} is in use by process {holder.pid} on {holder.host}.", remedy)
        if not announced and (announced := silence > 2 * liveness.BEAT_SECONDS):
            log.info(
                "%s has gone silent. Taking over in %.0f s, unless it answers.",
                holder.host,
                liveness.SILENCE_SECONDS - silence,
            )
        raise_if_stopped()
        time.sleep(_WATCH_SECONDS)


def _claim(store: Store, head: Head, config: Config, state: RunState, start_up_seconds: float) -> Writer:
    """Raises FencedError if the ledger has moved on since `head`."""
    writer = Writer(store, head)
    if not config.hardware.only_writer and not store.creates_exclusively(f"{layout.HEARTBEATS}/{writer.token}.probe"):
        raise BadInputError(
            f"{store.url} ignores create-if-absent, so two processes could fork a run in it.",
            "Use another store, or gs:// for Google's. "
            "Or set hardware.only_writer: true and see to it yourself that only one ever runs.",
        )
    notes = [f"{layout.entry_path(slot)} is damaged, and is passed over." for slot in head.unreadable]
    if holder := state.claim:
        state, note = _after_unclean_stop(store, head, state, holder)
        notes.append(note)
    preempted = bool(holder or (head.newest and head.newest.entry.note == "signal"))
    claim = liveness.claim_for(writer.token)
    claim = claim.replace(price_per_hour=config.hardware.price_per_hour, follows_preemption=preempted)
    state = spent(with_vitals(store, head, state).replace(claim=claim), start_up=start_up_seconds)
    writer.append("claim", state, " ".join(notes))
    for note in notes:
        log.warning("%s", note)
    return writer


def _after_unclean_stop(store: Store, head: Head, state: RunState, holder: Claim) -> tuple[RunState, str]:
    beat = liveness.last_beat(store, holder)
    lost = beat if beat and beat.step > state.step else None
    note = f"Process {holder.pid} on {holder.host} did not release the run. Continuing from step {state.step}"
    other = beat.other_seconds if beat and beat.slot == head.next_slot - 1 else 0
    state = spent(state, preempted=True, redone=lost.uncommitted_seconds if lost else 0, start_up=other)
    state = with_lost_work(state.replace(unclean_stops=state.unclean_stops + 1))
    return state, note + (f"; it had reached step {lost.step}." if lost else ".")


class Hold:
    """A claim that is held. Its heartbeat also watches the next slot, so that a holder hears of a take-over at once."""

    def __init__(self, writer: Writer) -> None:
        self.writer, self.fenced = writer, False
        self.on_pause: Callable[[], None] = lambda: None
        """This is called once someone has asked for a pause."""
        self.rows: list[StepRow] = []
        """The steps that are trained since the latest commit."""
        # A missed beat is not worth retrying: the next one is due soon.
        self._store = writer.store.impatient()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="milepost-heartbeat", daemon=True)
        if writer.state.claim:
            self._thread.start()

    @property
    def uncommitted_seconds(self) -> float:
        return sum(row.seconds for row in self.rows[:])

    def hear_pause(self) -> None:
        with suppress(MilepostError):
            if control.is_asked_to_pause(self._store, self.writer.token):
                self.on_pause()

    def release(self, state: RunState | None = None, note: str = "") -> None:
        """Ends the claim with an entry, unless it was fenced or the fate of its last entry is unknown."""
        if self._released.is_set():
            return
        self._released.set()
        if not self.writer.first_entry:
            return  # It has only looked.
        if self._thread.is_alive():
            self._thread.join(liveness.BEAT_SECONDS)
        with suppress(MilepostError):
            self._store.delete(layout.heartbeat_path(self.writer.token))
        if self.writer.can_write and not self.fenced:
            state = (state or self.writer.state).replace(claim=None)
            self.writer.append("release", state, note or state.phase)
            self.writer.sweep()

    def _beat(self) -> None:
        count = 0
        while not self.fenced and not self._released.wait(liveness.BEAT_SECONDS):
            entry, seconds = self.writer.entry, self.uncommitted_seconds
            beat = Beat(
                count=(count := count + 1),
                step=max((row.step for row in self.rows[-1:]), default=entry.state.step),
                uncommitted_seconds=seconds,
                slot=entry.slot,
                other_seconds=max(0.0, time.time() - entry.time - seconds),
            )
            with suppress(MilepostError):
                self._store.write(layout.heartbeat_path(self.writer.token), seal(beat))
                self.fenced |= self.writer.is_fenced(self._store)
            self.hear_pause()


@contextmanager
def holding(store: Store, head: Head, config: Config, state: RunState, start_up_seconds: float = 0.0) -> Iterator[Hold]:
    """Claims a run for training, a first checkpoint or a rollback. Raises FencedError if `head` is out of date."""
    writer = _claim(store, head, config, state, start_up_seconds)
    store.anchor_to(writer.first_entry)
    hold = Hold(writer)
    try:
        store.patience = config.chunk.outage_minutes * 60
        # What earlier holders left behind is deleted.
        store.discard_partial_writes()
        for name in filter(layout.HEARTBEAT_NAME.fullmatch, store.names(layout.HEARTBEATS)):
            if not name.startswith(writer.token):
                store.delete(f"{layout.HEARTBEATS}/{name}")
        if head.newest:  # Any other request may be for a holder that has already taken over from us.
            control.withdraw_request(store, head.newest.entry.writer)
        writer.sweep()
        yield hold
    finally:
        try:
            hold.release()
        finally:
            store.anchor_to(None)


@contextmanager
def looking(store: Store, head: Head, config: Config) -> Iterator[Hold]:
    """Stands in for a claim where no work is expected, so that a command with nothing to do changes nothing.

    Should it write an entry after all, that still takes the next slot or is fenced, as any other does.
    """
    store.patience = config.chunk.outage_minutes * 60
    hold = Hold(Writer(store, head))
    try:
        yield hold
    finally:
        hold.release()


def commit_initial_checkpoint(
    store: Store, state: RunState, step: int, machine: Machine, upload: Callable[[str], Saved]
) -> Status:
    """Gives a run a first checkpoint that it did not train, for an import or a branch.

    Until the commit, the ledger holds only the origin, and on that the run refuses to train from step 0.
    """
    head = read_head(store)
    if not head.state:
        require_unused(store)
    elif not (head.state.awaits_its_data and head.state.origins[0].sha256 == state.origins[0].sha256):
        # An unfinished branch holds only a copy of these very weights, so one with other settings may replace it.
        require_no_checkpoint(head.state)
    require_free(store, head)
    with holding(store, head, state.config, state.replace(plan=None)) as hold:
        saved = upload(checkpoint_id := hold.writer.new_checkpoint_id())
        state = state.replace(claim=hold.writer.state.claim, machine=machine, vitals=afresh(state.vitals, step))
        hold.writer.commit(complete_upload(store, state, checkpoint_id, step, saved, machine, rows=()), state)
    return released_status(store.url, hold.writer.state)


def finish_start(store: Store) -> Status:
    """Ends an import or a branch whose work is committed. It writes nothing if that was done before."""
    head, state = open_run(store)
    # Until a run has been started for training, any claim on it is that of the command which made it.
    if state.awaits_its_data or (state.claim and not state.starts):
        require_free(store, head)
        with holding(store, head, state.config, state.replace(awaits_its_data=False)):
            pass
        head, state = open_run(store)
    return status_of(store, head, state)
