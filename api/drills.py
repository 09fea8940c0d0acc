"""Lets users prove exact resume for themselves, on their own config, store and hardware."""

import os
import random
from collections.abc import Mapping
from typing import Any

from ..core.errors import BadInputError
from ..runtime.drills import Drill, require_trusted_code, run_drill, scratch_folder
from ..runtime.setup.target import open_target
from .training import Path


def drill(
    target: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    kills: int = 3,
    chunk_steps: int = 5,
    seed: int | None = None,
    scratch: Path | None = None,
) -> Drill:
    """Trains a short copy of `target` twice: once unbroken, and once with `kills` SIGKILLs at random moments.

    Both are made in a new folder under `scratch`, which may be in a bucket, and deleted afterwards.
    """
    from ..flows.server import prefect_server

    if kills < 1 or chunk_steps < 1:
        raise BadInputError("A drill needs at least one kill, and one step a chunk.", "Give positive numbers.")
    opened = open_target(os.fspath(target), overrides or {})
    require_trusted_code(opened)
    with scratch_folder(os.fspath(scratch) if scratch else None) as folder, prefect_server() as api_url:
        return run_drill(opened, folder, api_url, kills=kills, chunk_steps=chunk_steps, chance=random.Random(seed))
