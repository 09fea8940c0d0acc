"""One HTML page about one or more runs, which needs no network."""

import os
from collections.abc import Sequence
from typing import Literal

from ...core.errors import BadInputError
from ...core.records import Record
from ...runtime.setup.target import run_of
from ...storage.store import open_store, urls
from ...storage.sweeps import latest_definition
from ..files import write_file
from ..training import Path


class Report(Record):
    path: str
    size: int
    runs: tuple[str, ...]


def report(
    runs: Path | Sequence[Path], output: Path = "report.html", *, by: Literal["step", "tokens"] = "step"
) -> Report:
    """Overlays the runs' curves, with `by` along the bottom. `output` may be a bucket's URL.

    A sweep stands for its arms, and adds their ranking and its fitted law.
    """
    from ...monitoring.report.history import read_story
    from ...monitoring.report.page import MARK, points_for, render

    given = [runs] if isinstance(runs, str | os.PathLike) else runs
    stores = {store.url: store for store in (run_of(os.fspath(run)) for run in given)}
    sweep = None
    if len(stores) == 1 and latest_definition(only := next(iter(stores.values()))):
        from .sweep_section import describe_sweep

        ranking, sweep = describe_sweep(only)
        stores = {arm.run: open_store(arm.run) for arm in ranking.arms if arm.state not in ("new", "damaged")}
    if not stores or by not in ("step", "tokens"):
        raise BadInputError("A report needs a run, and plots by step or by tokens.", "Try: milepost report RUN")
    path = urls.absolute(os.fspath(output))
    folder, name = open_store(urls.parent(path)), urls.basename(path)
    is_page = name.lower().endswith((".html", ".htm"))
    if urls.exists_locally(path) and not urls.is_local_file(path):
        raise BadInputError(f"{path} is not a file.", "Name one, as in -o report.html.")
    if not is_page and (start := folder.read(name, 0, 1000)) and MARK.encode() not in start:
        raise BadInputError(f"{path} exists, and is not a report.", "Give -o a name that ends in .html.")
    page = render([read_story(store, by, points_for(len(stores))) for store in stores.values()], by, sweep).encode()
    write_file(path, page)
    return Report(path=path, size=len(page), runs=tuple(stores))
