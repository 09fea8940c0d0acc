"""Makes an export appear whole or not at all, and never over something else.

The export is written into a scratch folder beside its target, and then renamed. If the target exists, the two
are compared instead. Running the same export again therefore succeeds and changes nothing, and any other is
refused.
"""

import fcntl
import filecmp
import logging
import pathlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from ...core.errors import BadInputError, BusyError
from ...storage.store import urls

log = logging.getLogger(__name__)


def require_usable_target(url: str, *, is_file: bool) -> None:
    """Refuses, before any work, a target that is neither free nor possibly the result of the same export."""
    target = pathlib.Path(url)
    if not urls.is_local(url):
        is_usable = False
    elif is_file:
        is_usable = not target.is_dir()
    else:
        is_usable = _is_free(target) or any(target.glob("*.safetensors"))
    if not is_usable:
        raise _cannot_export(url)


@contextmanager
def staged_for(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path at which to write a file or a folder. It becomes `target` if the block ends without an error."""
    try:
        with _scratch_beside(target) as scratch:
            staged = scratch / target.name
            yield staged
            _publish(staged, target)
    except OSError as error:
        raise BadInputError(
            f"Cannot write {target}: {error.strerror or error}.", "Check its permissions and free space."
        ) from None


@contextmanager
def _scratch_beside(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """The folder has a fixed name, so that the next export removes what a killed one left.

    A lock tells such leftovers from the folder of an export that is still running.
    """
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


def _publish(staged: pathlib.Path, target: pathlib.Path) -> None:
    if _is_free(target):
        staged.rename(target)
    elif _holds_the_same_model(target, staged):
        log.info("This model is exported already.")
    else:
        raise _cannot_export(f"{target}, which holds something else")


def _holds_the_same_model(target: pathlib.Path, staged: pathlib.Path) -> bool:
    """The user may have edited the model card, or added files, since the earlier export."""
    if staged.is_file():
        files = [staged]
    else:
        files = [path for path in staged.rglob("*") if path.is_file() and path.name != "README.md"]
    for new in files:
        existing = target / new.relative_to(staged)
        if not existing.is_file() or not filecmp.cmp(new, existing, shallow=False):
            return False
    return True


def _is_free(target: pathlib.Path) -> bool:
    return not target.exists() or (target.is_dir() and not any(target.iterdir()))


def _cannot_export(target: str) -> BadInputError:
    return BadInputError(f"Cannot export to {target}.", "Give a new file, or a new or empty folder, on this machine.")
