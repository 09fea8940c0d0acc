"""The messages between the flow's process and the trainer. None of them holds a tensor.

The client sends one command at a time, and the trainer ends each with a `Reply`. Before that it may send a `StepRow`,
`Uploaded`, `Note` or `Alive`. A chunk is `Load`, `Train`, and then `Save` or `SaveInBackground`. Only `Halt` is sent
while a command is under way.
"""

from typing import NamedTuple

from ...core.config import Config
from ...core.errors import MilepostError
from ...core.records import Machine
from ...storage.run.checkpoints import SavedState
from ...storage.run.plan import Plan
from ...storage.run.state import Checkpoint, Origin
from ...storage.store import StoredFile


class Load(NamedTuple):
    """Hold this checkpoint, or with None the initial weights. Answered with Loaded."""

    config: Config
    plan: Plan
    checkpoint: Checkpoint | None
    previous: Machine | None
    origins: tuple[Origin, ...] = ()
    claim: StoredFile | None = None
    """Nothing is uploaded once this ledger entry is gone."""
    life_seconds: float = 0.0
    """How long this machine is expected to last."""


class Loaded(NamedTuple):
    machine: Machine
    parameters: int


class Train(NamedTuple):
    """Answered with Trained, after a StepRow for each step."""

    until_step: int
    seconds: float
    """No step starts after this, though the first always does."""
    limit_seconds: float
    """No step starts that would end after this."""


class Trained(NamedTuple):
    out_of_time: bool
    halted: bool


class Save(NamedTuple):
    """Upload what is in memory as this checkpoint. Answered with SavedState."""

    checkpoint_id: str


class SaveInBackground(NamedTuple):
    """Copy what is in memory to the host, and upload that as this checkpoint while later commands are handled.

    It is answered with False if the host has no room. Otherwise Uploaded follows, before any error is reported.
    """

    checkpoint_id: str


class AwaitUpload(NamedTuple):
    """Answered once Uploaded has been sent."""


class Uploaded(NamedTuple):
    result: SavedState | MilepostError


class Evaluate(NamedTuple):
    """Answered with an Evaluation, or with None if it was cut short."""

    limit_seconds: float
    with_tasks: bool = False


class Fit(NamedTuple):
    """Asks what `auto` would choose on this machine. It is answered with a Machine."""

    config: Config
    previous: Machine | None
    total_steps: int
    source: bytes | None
    """The code of `model.factory`."""
    life_seconds: float = 0.0


class Probe(NamedTuple):
    """Asks for a few real steps on random tokens. It is answered with a Measurement."""

    config: Config
    machine: Machine
    source: bytes | None


class Measurement(NamedTuple):
    machine: Machine
    parameters: int
    checkpoint_bytes: int
    peak_memory_bytes: int
    estimated_memory_bytes: int | None
    step_seconds: float
    host_bytes_free: int
    """The first rank's host had this much to spare while it trained."""
    fp8_width: int | None = None
    """The network's width, if it is known and the card has fp8."""


class Halt(NamedTuple):
    """End training or evaluation at the next step, and start neither until the next `Load`. Saving goes on."""


class Quit(NamedTuple):
    """Passed on to the processes that a launcher started, which the client cannot end itself."""


class Alive(NamedTuple):
    """Some progress was made."""


class Note(NamedTuple):
    level: int
    text: str


class Reply(NamedTuple):
    """The last message for a command: its result, or the error to raise."""

    value: object


Command = Load | Train | Save | SaveInBackground | AwaitUpload | Evaluate | Fit | Probe
