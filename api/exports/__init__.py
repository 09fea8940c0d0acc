"""Writes a checkpoint as a Hugging Face folder, or as a GGUF file."""

import fcntl
import filecmp
import logging
import os
import pathlib
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ...core.errors import BadInputError, BusyError
from ...core.records import Record
from ...runtime.checkpoint_reader import OpenedCheckpoint, open_checkpoint
from ...runtime.setup.target import run_of
from ...storage.run.retention import best_of, last_is_clearly_worse
from ...storage.store import urls
from ..training import Path

log = logging.getLogger(__name__)

Dtype = Literal["float32", "bfloat16", "float16", "q8_0"]


class Export(Record):
    folder: str
    """For a GGUF file, this is the folder that holds it."""
    step: int
    files: list[str]


def export(checkpoint: Path, folder: Path, *, raw: bool = False, dtype: Dtype = "float32") -> Export:
    """The export appears whole or not at all. `raw` keeps our own names, and works for any network.

    A name that ends in `.gguf` gives one file for llama.cpp and Ollama. A target that holds this very export is
    left as it is.
    """
    from .folder import write_folder
    from .gguf_file import write_gguf

    target = pathlib.Path(url := urls.absolute(os.fspath(folder)))
    is_gguf = target.suffix.lower() == ".gguf"
    if not urls.is_local(url) or not _may_be_an_export(target, is_gguf=is_gguf):
        raise _taken(url)
    if (raw and is_gguf) or (dtype == "q8_0" and not is_gguf):
        raise BadInputError(
            "--raw is for a folder." if is_gguf else "q8_0 is for a file whose name ends in .gguf.",
            "Leave it out, or give another name.",
        )
    with open_checkpoint(os.fspath(checkpoint), run_of) as opened:
        try:
            with _scratch_beside(target) as scratch:
                staged = scratch / target.name
                if is_gguf:
                    write_gguf(opened, staged, dtype)
                else:
                    write_folder(opened, staged, dtype, raw=raw)
                files = [target.name] if is_gguf else sorted(os.listdir(staged))
                _publish(staged, target)
        except OSError as error:
            raise BadInputError(
                f"Cannot write {target}: {error.strerror or error}.", "Check its permissions and free space."
            ) from None
    _mention_a_better_model(opened)
    return Export(folder=str(target.parent if is_gguf else target), step=opened.manifest.step, files=files)


def _is_free(target: pathlib.Path) -> bool:
    return not target.exists() or (target.is_dir() and not any(target.iterdir()))


def _may_be_an_export(target: pathlib.Path, *, is_gguf: bool) -> bool:
    """Refuses at once what cannot be the result of the same command."""
    if is_gguf:
        return not target.is_dir()
    return _is_free(target) or any(target.glob("*.safetensors"))


def _taken(url: str) -> BadInputError:
    return BadInputError(f"Cannot export to {url}.", "Give a new file, or a new or empty folder, on this machine.")


def _publish(staged: pathlib.Path, target: pathlib.Path) -> None:
    """Leaves alone a target that holds this very model. Its card may have been edited, and files added."""
    if _is_free(target):
        staged.rename(target)
        return
    files = [path for path in staged.rglob("*") if path.is_file() and path.name != "README.md"]
    for ours in [staged] if staged.is_file() else files:
        theirs = target / ours.relative_to(staged)
        if not (theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False)):
            raise _taken(f"{target}, which holds something else")
    log.info("This model is exported already.")


@contextmanager
def _scratch_beside(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """The folder has a fixed name, so that the next export frees what a killed one left. A lock tells the two apart."""
    scratch = target.with_name(f".{target.name}.partial")
    scratch.mkdir(parents=True, exist_ok=True)
    with (scratch / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(f"Another process is exporting to {target}.", "Wait for it to end.") from None
        except OSError:
            pass  # Some network mounts have no locks.
        try:
            shutil.rmtree(scratch / "export", ignore_errors=True)
            (scratch / "export").mkdir()
            yield scratch / "export"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _mention_a_better_model(opened: OpenedCheckpoint) -> None:
    run, step = opened.run, opened.checkpoint.step
    if opened.checkpoint != run.latest or opened.reference.which == "best":
        return
    if run.vitals and run.vitals.stability.diverged_at and (healthy := run.last_healthy):
        name = shlex.quote(f"{opened.store.url}@{healthy.step}")
        log.warning("The run had diverged by step %d. For its last healthy model, export %s", step, name)
    elif last_is_clearly_worse(run.checkpoints) and (best := best_of(run.checkpoints)):
        name = shlex.quote(f"{opened.store.url}@best")
        log.warning("Step %d is clearly worse on the validation text than step %d. Export %s", step, best.step, name)
