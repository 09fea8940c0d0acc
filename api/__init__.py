"""What a person can do with a run. Importing this loads neither torch nor Prefect."""

from ..core.errors import BadInputError, BusyError, DamagedError, DivergedError, MilepostError, StoreError
from ..core.records import DatasetSummary, Evaluation, StepRow
from ..storage.run.status import Status
from ..tasks.control.request import Outcome
from .demonstration import Demo, demo
from .drilling import Drill, drill
from .inspection import BatchRows, batch, metrics, status
from .models import evaluate, sample
from .repair import Verification, rollback, verify
from .training import prepare, train

__all__ = [
    "BadInputError",
    "BatchRows",
    "BusyError",
    "DamagedError",
    "DatasetSummary",
    "Demo",
    "DivergedError",
    "Drill",
    "Evaluation",
    "MilepostError",
    "Outcome",
    "Status",
    "StepRow",
    "StoreError",
    "Verification",
    "batch",
    "demo",
    "drill",
    "evaluate",
    "metrics",
    "prepare",
    "rollback",
    "sample",
    "status",
    "train",
    "verify",
]
