"""Writes a checkpoint as a Hugging Face folder, or as a GGUF file."""

import os
import pathlib
import tempfile
from typing import Literal

from ...core.errors import BadInputError
from ...core.records import Record
from ...storage.run.reader import open_checkpoint
from ...storage.store import urls
from ...tasks.setup.target import run_of
from ..training import Path

Dtype = Literal["float32", "bfloat16", "float16", "q8_0"]


class Export(Record):
    folder: str
    """For a GGUF file, this is the folder that holds it."""
    step: int
    files: list[str]


def export(checkpoint: Path, folder: Path, *, raw: bool = False, dtype: Dtype = "float32") -> Export:
    """The export appears whole or not at all. `raw` keeps our own names, and works for any network.

    A name that ends in `.gguf` gives one file for llama.cpp and Ollama.
    """
    from .folder import write_folder
    from .gguf_file import write_gguf

    target = pathlib.Path(url := urls.absolute(os.fspath(folder)))
    is_gguf = target.suffix.lower() == ".gguf"
    if not urls.is_local(url) or target.is_file() or (target.is_dir() and (is_gguf or any(target.iterdir()))):
        raise BadInputError(f"Cannot export to {url}.", "Give a new file, or a new or empty folder, on this machine.")
    if (raw and is_gguf) or (dtype == "q8_0" and not is_gguf):
        raise BadInputError(
            "--raw is for a folder." if is_gguf else "q8_0 is for a file whose name ends in .gguf.",
            "Leave it out, or give another name.",
        )
    with open_checkpoint(os.fspath(checkpoint), run_of) as opened:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
                staged = pathlib.Path(scratch, target.name)
                write_gguf(opened, staged, dtype) if is_gguf else write_folder(opened, staged, dtype, raw=raw)
                staged.rename(target)
        except OSError as error:
            raise BadInputError(
                f"Cannot write {target}: {error.strerror or error}.", "Check its permissions and free space."
            ) from None
    place, files = (target.parent, [target.name]) if is_gguf else (target, sorted(os.listdir(target)))
    return Export(folder=str(place), step=opened.manifest.step, files=files)
