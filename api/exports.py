"""`export`: writes a checkpoint as a Hugging Face folder, or as a GGUF file.

It only reads the run, so it works while the run trains. The writers import torch, and are imported only when
needed.
"""

import logging
import os
import pathlib
import shlex
from typing import Literal

from ..core.errors import BadInputError
from ..core.records import Record
from ..runtime.checkpoint_reader import OpenedCheckpoint, open_checkpoint
from ..runtime.export.staging import require_usable_target, staged_for
from ..runtime.setup.target import run_of
from ..storage.run.retention import best_of, last_is_clearly_worse
from ..storage.store import urls
from .training import Path

log = logging.getLogger(__name__)

Dtype = Literal["float32", "bfloat16", "float16", "q8_0"]


class Export(Record):
    folder: str
    """For a GGUF file, the folder that holds it."""
    step: int
    files: list[str]


def export(checkpoint: Path, folder: Path, *, raw: bool = False, dtype: Dtype = "float32") -> Export:
    """Writes a checkpoint as a Hugging Face folder, or as a file for llama.cpp and Ollama if the name ends in `.gguf`.

    `raw` keeps our own names of the weights, and works for any network. The export appears whole or not at all. A
    target that already holds the same export is left as it is.
    """
    from ..runtime.export.folder import write_folder
    from ..runtime.export.gguf_file import write_gguf

    url = urls.absolute(os.fspath(folder))
    target = pathlib.Path(url)
    is_gguf = target.suffix.lower() == ".gguf"
    require_usable_target(url, is_file=is_gguf)
    _check_options(is_gguf=is_gguf, raw=raw, dtype=dtype)

    with open_checkpoint(os.fspath(checkpoint), run_of) as opened, staged_for(target) as staged:
        if is_gguf:
            write_gguf(opened, staged, dtype)
            result = Export(folder=str(target.parent), step=opened.manifest.step, files=[target.name])
        else:
            write_folder(opened, staged, dtype, raw=raw)
            result = Export(folder=str(target), step=opened.manifest.step, files=sorted(os.listdir(staged)))
    _mention_a_better_model(opened)
    return result


def _check_options(*, is_gguf: bool, raw: bool, dtype: Dtype) -> None:
    remedy = "Leave it out, or give another name."
    if raw and is_gguf:
        raise BadInputError("--raw is for a folder.", remedy)
    if dtype == "q8_0" and not is_gguf:
        raise BadInputError("q8_0 is for a file whose name ends in .gguf.", remedy)


def _mention_a_better_model(opened: OpenedCheckpoint) -> None:
    """Warns if the latest checkpoint was exported, and the run has a better one."""
    run = opened.run
    step = opened.checkpoint.step
    if opened.checkpoint != run.latest or opened.reference.which == "best":
        return
    has_diverged = run.vitals and run.vitals.stability.diverged_at
    healthy = run.last_healthy
    best = best_of(run.checkpoints)
    if has_diverged and healthy:
        name = shlex.quote(f"{opened.store.url}@{healthy.step}")
        log.warning("The run had diverged by step %d. For its last healthy model, export %s", step, name)
    elif last_is_clearly_worse(run.checkpoints) and best:
        name = shlex.quote(f"{opened.store.url}@best")
        log.warning("Step %d is clearly worse on the validation text than step %d. Export %s", step, best.step, name)
