"""Several writers on one ledger. A frozen writer is one that is not chosen for a while."""

from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from milepost.core.config import Config, Keep
from milepost.core.errors import FencedError, UnreachableError
from milepost.core.records import Evaluation
from milepost.storage.run import history, layout, ledger
from milepost.storage.run.ledger import Writer
from milepost.storage.run.retention import retained
from milepost.storage.run.state import Checkpoint, RunState
from milepost.storage.store import Store, StoredFile
from milepost.storage.store.backend import TransientError
from support.runs import TINY

CONFIG = Config.model_validate(TINY | {"keep": {"last": 2}})


class Memory:
    """One writer's view of shared files. Its deletes wait until it wakes, and its next reply may be lost."""

    def __init__(self, files):
        self.files, self.late_deletes, self.loses_reply = files, [], False

    def read(self, path, start=None, end=None):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def write(self, path, data):
        self.files[path] = data

    def create(self, path, data):
        if path in self.files:
            raise FileExistsError(path)
        self.files[path] = data
        if self.loses_reply:
            raise TransientError("lost")

    def names(self, folder):
        below = [path.removeprefix(f"{folder}/") for path in self.files if path.startswith(f"{folder}/")]
        return list({"".join(path.partition("/")[:2]) for path in below})

    def delete(self, path):
        self.late_deletes.append(path)

    def age(self, path):
        return len(self.read(path)) * 0.0


def checkpoint_at(step, id="", parent=None, manifest=None, metrics=None, loss=None, due=False):
    nothing = StoredFile.of("", b"")
    return Checkpoint(
        id=id or str(step),
        parent=parent,
        step=step,
        tokens=0,
        weights_sha256="",
        manifest=manifest or nothing,
        metrics=metrics or nothing,
        evaluation_due=due,
        evaluation=loss and Evaluation(loss=loss, perplexity=1, bits_per_byte=None, tokens=1),
    )


class Process:
    def __init__(self, files):
        self.backend = Memory(files)
        self.store = Store("memory", self.backend, retry_seconds=0)
        self.head = ledger.read_head(self.store)
        self.writer = self.upload = None


anyone = st.integers(0, 2)


class Writers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.files, self.acknowledged = {}, {}
        self.store = Store("memory", Memory(self.files), retry_seconds=0)
        self.processes = [Process(self.files) for _ in range(3)]
        self.backends = [process.backend for process in self.processes]

    @initialize(chunks=st.integers(0, 3))
    def begin(self, chunks):
        self.claim(0)
        for _ in range(chunks):
            self.train_a_chunk(0)

    def attempt(self, process, write):
        with suppress(FencedError, UnreachableError):
            write()
            path = layout.entry_path(ledger.read_head(self.store).next_slot - 1)
            assert self.acknowledged.setdefault(path, self.files[path]) == self.files[path]
            assert ledger.read_head(self.store).newest.entry.writer == process.writer.token

    @rule(who=anyone, at_once=st.booleans())
    def start(self, who, at_once):
        self.processes[who] = Process(self.files)
        self.backends.append(self.processes[who].backend)
        if at_once:
            self.claim(who)

    @rule(who=anyone)
    def claim(self, who):
        if not (process := self.processes[who]).writer:
            process.writer = Writer(process.store, process.head)
            self.attempt(process, lambda: process.writer.append("claim", process.head.state or RunState(config=CONFIG)))

    def holder(self, who):
        process = self.processes[who]
        return process if process.writer and process.writer.can_write else None

    @rule(who=anyone)
    def upload(self, who):
        if process := self.holder(who):
            id, latest = process.writer.new_checkpoint_id(), process.writer.state.latest
            manifest = process.store.put(f"{layout.checkpoint_folder(id)}/checkpoint.json", id.encode())
            metrics = process.store.put(layout.metrics_path(id), id.encode())
            process.upload = checkpoint_at(process.writer.state.step + 1, id, latest and latest.id, manifest, metrics)

    @rule(who=anyone, loses_reply=st.sampled_from([False, False, False, True]))
    def commit(self, who, loses_reply=False):
        if (process := self.holder(who)) and (upload := process.upload):
            process.upload, process.backend.loses_reply = None, loses_reply
            self.attempt(process, lambda: process.writer.commit(upload, process.writer.state))
            if not process.writer.can_write:
                process.writer.abandon(upload.id)

    @rule(who=anyone)
    def train_a_chunk(self, who):
        self.upload(who)
        self.commit(who)
        self.prune(who)

    @rule(who=anyone)
    def roll_back(self, who):
        if (process := self.holder(who)) and len((state := process.writer.state).checkpoints) > 1:
            process.upload = None
            self.attempt(
                process, lambda: process.writer.append("rollback", state.replace(checkpoints=state.checkpoints[:1]))
            )

    @rule(who=anyone)
    def prune(self, who):
        if writer := self.processes[who].writer:
            writer.delete_unlisted_uploads()

    @rule()
    def wake(self):
        for backend in self.backends:
            while backend.late_deletes:
                self.files.pop(backend.late_deletes.pop(), None)

    @invariant()
    def there_is_one_history_and_its_files_exist(self):
        head = ledger.read_head(self.store)
        reads = [ledger.read_entry(self.store, slot) for slot in range(head.next_slot)]
        for before, after in pairwise(reads):
            assert after.entry.previous_sha256 == before.sha256
            assert after.entry.kind == "claim" or after.entry.writer == before.entry.writer
        assert self.acknowledged.items() <= self.files.items()
        # Deletes that are still on their way count as done.
        present = self.files.keys() - {path for backend in self.backends for path in backend.late_deletes}
        assert {kept.manifest.path for read in reads[-2:] for kept in read.entry.state.checkpoints} <= present
        chunks = history.lineage(self.store, head, reads)
        assert [chunk.step for chunk in chunks] == list(range(1, len(chunks) + 1))
        assert {chunk.metrics.path for chunk in chunks} <= present


TestWriters = Writers.TestCase
TestWriters.settings = settings(max_examples=40, stateful_step_count=40)


def test_an_upload_cannot_commit_after_its_slot():
    store = Store("memory", Memory({}), retry_seconds=0)
    writer = Writer(store, ledger.read_head(store))
    late = checkpoint_at(1, writer.new_checkpoint_id())
    writer.append("claim", RunState(config=CONFIG))
    with pytest.raises(RuntimeError, match="missed its slot"):
        writer.commit(late, writer.state)


@pytest.mark.parametrize(
    ("keep", "steps"),
    [
        ({"last": 2}, [20, 30, 50, 60]),
        ({"last": 2, "best": 0}, [30, 50, 60]),
        ({"last": 2, "best": 2}, [10, 20, 30, 50, 60]),
        ({"last": 2, "every_steps": 20, "best": 0}, [20, 30, 40, 50, 60]),
        ({"last": 2, "milestones": [10], "best": 0}, [10, 30, 50, 60]),
    ],
)
def test_retention_keeps_what_is_asked_and_whatever_awaits_evaluation(keep, steps):
    losses = {10: 2.0, 20: 1.0, 30: None, 40: 3.0, 50: 4.0, 60: 5.0}
    checkpoints = [checkpoint_at(step, loss=loss, due=True) for step, loss in losses.items()]
    assert [kept.step for kept in retained(checkpoints, Keep(**keep))] == steps
