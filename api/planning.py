"""The `plan` command: the time, memory, storage and cost that a run will take, found out before it is started.

It checks the config as `train` would, tries out the store, sizes the corpus, and times a few real steps. Until the data
is prepared, the corpus's size is estimated from a sample. The speed is that of this machine.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ..runtime.planning.estimates import Draft, RunPlan, estimate
from ..runtime.planning.measurement import check_store, measure
from ..runtime.setup.request import Request
from ..runtime.setup.target import open_target
from ..storage.run import layout
from ..storage.run.state import RunState
from ..storage.store.backend import Retention
from .training import Path

__all__ = ["RunPlan", "plan"]


def plan(target: Path, overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False) -> RunPlan:
    """Estimates what a run will take, from a few real optimizer steps. It creates no run, and changes none."""
    draft = _draft(os.fspath(target), overrides or {}, trust_code)
    previous_machine = draft.state.fallback or draft.state.machine
    measured = measure(draft.config, previous_machine, draft.steps, draft.network_source)
    return estimate(draft, measured)


def _draft(target: str, overrides: Mapping[str, Any], trust_code: bool) -> Draft:
    """Checks the config and the store, sizes the corpus, and resolves the config for it."""
    from ..runtime.planning.data_size import data_size
    from ..runtime.setup.checks import check
    from ..runtime.setup.conversations import with_seq_len
    from ..runtime.setup.planning import resolve_plan, upgraded
    from ..runtime.trainer.client import dismiss_followers

    with ExitStack() as before_measuring:
        # Under a launcher, the other ranks wait for a trainer. They must be let go if an error comes first.
        before_measuring.callback(dismiss_followers)
        opened = open_target(target, overrides)
        setup = check(opened, Request(target=target, amend=True, trust_code=trust_code), lambda: None)
        config = setup.config
        state = opened.head.state or RunState(config=config)
        retentions: list[Retention] = []
        store = check_store(opened.store, retentions.append)
        data = data_size(opened, setup)
        trained = upgraded(state, layout.data_store(opened.store, config)).plan if state.checkpoints else None
        config, segments, steps = resolve_plan(
            with_seq_len(config, data.seq_len),
            trained.segments if trained else (),
            state.step,
            data.manifest or "estimate",
            data.part_tokens,
            data.words,
            data.vocabulary,
            data.streams,
            trained.skips if trained else (),
            data.by_length,
            rules=setup.corpus.rules,
        )
        source = setup.network_source
        if source is None and state.plan and state.plan.network_source:
            source = opened.store.fetch(state.plan.network_source)
        before_measuring.pop_all()
    return Draft(
        url=opened.store.url,
        setup=setup,
        state=state,
        has_trained=trained is not None,
        config=config,
        segments=segments,
        steps=steps,
        data=data,
        network_source=source,
        store=store,
        retention=retentions[0] if retentions else None,
    )
