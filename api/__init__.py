"""What a person can do with a run. Importing this loads neither torch nor Prefect."""

from ..core.errors import BadInputError, BusyError, DamagedError, DivergedError, MilepostError, StoreError
from ..core.records import DatasetSummary, Evaluation, SourcePreview, StepRow, TaskEvaluation
from ..storage.run.health import Finding
from ..storage.run.state import Origin
from ..storage.run.status import Status
from ..tasks.setup.request import Outcome
from ..tasks.tracking.events import (
    Advanced,
    Committed,
    Evaluated,
    Event,
    Paced,
    Prepared,
    Started,
    Stepped,
    Subscriber,
    Surveyed,
)
from .branching import branch
from .chatting import Chat, chat
from .demonstration import Demo, demo
from .drilling import Drill, drill
from .exporting import Export, export
from .freeing import Removal, delete, prune
from .importing import import_checkpoint
from .inspection import BatchRows, batch, metrics, status
from .launching import torchrun
from .models import evaluate, sample
from .overseeing import list_runs, pause
from .planning import RunPlan, plan
from .planning.overlap import OverlapPlan
from .repair import Verification, verify
from .reporting import Report, report
from .rolling_back import rollback
from .scheduling import Schedule, schedule, unschedule
from .serving import Serving, serve
from .starting import init
from .sweeping import Arm, Prediction, SweepResult, predict, sweep
from .training import prepare, train

__all__ = [
    "Advanced",
    "Arm",
    "BadInputError",
    "BatchRows",
    "BusyError",
    "Chat",
    "Committed",
    "DamagedError",
    "DatasetSummary",
    "Demo",
    "DivergedError",
    "Drill",
    "Evaluated",
    "Evaluation",
    "Event",
    "Export",
    "Finding",
    "MilepostError",
    "Origin",
    "Outcome",
    "OverlapPlan",
    "Paced",
    "Prediction",
    "Prepared",
    "Removal",
    "Report",
    "RunPlan",
    "Schedule",
    "Serving",
    "SourcePreview",
    "Started",
    "Status",
    "StepRow",
    "Stepped",
    "StoreError",
    "Subscriber",
    "Surveyed",
    "SweepResult",
    "TaskEvaluation",
    "Verification",
    "batch",
    "branch",
    "chat",
    "delete",
    "demo",
    "drill",
    "evaluate",
    "export",
    "import_checkpoint",
    "init",
    "list_runs",
    "metrics",
    "pause",
    "plan",
    "predict",
    "prepare",
    "prune",
    "report",
    "rollback",
    "sample",
    "schedule",
    "serve",
    "status",
    "sweep",
    "torchrun",
    "train",
    "unschedule",
    "verify",
]
