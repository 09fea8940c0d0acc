"""What a person can do with a run: a function for each command, and the records that they return.

Importing this loads neither torch nor Prefect, so that `milepost status` answers at once. That is why many functions
here import what they need only when they are called.
"""

from ..core.errors import BadInputError, BusyError, DamagedError, DivergedError, MilepostError, StoreError
from ..core.records import DatasetSummary, Evaluation, Funnel, SourcePreview, SourceSample, StepRow, TaskEvaluation
from ..monitoring.causes import Cause
from ..monitoring.events import (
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
    WentBack,
)
from ..monitoring.health import Finding
from ..monitoring.status import ExportStatus, Status
from ..runtime.cleanup.removal import Removal
from ..runtime.diagnosis.results import (
    BadSteps,
    FileLoss,
    ScoredDocument,
    ScoredRow,
    Scorer,
    StepDiagnosis,
    Suggestion,
    WorstSteps,
)
from ..runtime.drills import Drill
from ..runtime.planning.estimates import CardPlan, Fp8Plan, OverlapPlan, TimeEstimate
from ..runtime.setup.request import Outcome
from ..runtime.verification import Verification
from ..storage.run.accounts import Recovery
from ..storage.run.state import Origin
from .cleanup import delete, prune
from .demo_run import Demo, demo
from .diagnosis import diagnose
from .drills import drill
from .exports import Export, export
from .first_config import init
from .inspection import BatchRows, batch, funnel, metrics, status
from .models import Chat, chat, evaluate, sample
from .planning import RunPlan, plan
from .repair import rollback, verify
from .reports import Report, report
from .run_control import list_runs, pause
from .schedules import Schedule, schedule, unschedule
from .server import Serving, serve
from .starts import branch, import_checkpoint
from .sweeps import Arm, Prediction, SweepResult, predict, sweep
from .torchrun import torchrun
from .training import prepare, train

__all__ = [
    "Advanced",
    "Arm",
    "BadInputError",
    "BadSteps",
    "BatchRows",
    "BusyError",
    "CardPlan",
    "Cause",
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
    "ExportStatus",
    "FileLoss",
    "Finding",
    "Fp8Plan",
    "Funnel",
    "MilepostError",
    "Origin",
    "Outcome",
    "OverlapPlan",
    "Paced",
    "Prediction",
    "Prepared",
    "Recovery",
    "Removal",
    "Report",
    "RunPlan",
    "Schedule",
    "ScoredDocument",
    "ScoredRow",
    "Scorer",
    "Serving",
    "SourcePreview",
    "SourceSample",
    "Started",
    "Status",
    "StepDiagnosis",
    "StepRow",
    "Stepped",
    "StoreError",
    "Subscriber",
    "Suggestion",
    "Surveyed",
    "SweepResult",
    "TaskEvaluation",
    "TimeEstimate",
    "Verification",
    "WentBack",
    "WorstSteps",
    "batch",
    "branch",
    "chat",
    "delete",
    "demo",
    "diagnose",
    "drill",
    "evaluate",
    "export",
    "funnel",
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
