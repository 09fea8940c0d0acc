"""Frees the storage of a run or a sweep. Both commands can show what would go before anything does."""

import os
from collections.abc import Mapping
from typing import Any

from ..core.config.loading import nest
from ..core.errors import BadInputError
from ..runtime.cleanup.deleting import delete_run, delete_sweep
from ..runtime.cleanup.pruning import prune_run, prune_sweep
from ..runtime.cleanup.removal import Confirm, Removal
from ..runtime.setup.target import run_of
from ..storage.run.ledger import sweep_definitions
from .training import Path


def prune(
    run: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    for_export: bool = False,
    shared_tokens: bool = False,
    yes: Confirm = False,
) -> Removal:
    """Deletes the checkpoints that `keep` lets go or a rollback has set aside, and unused tokens.

    `overrides` tighten `keep`, as in {"keep.last": 2}. `for_export` leaves a complete run only what exporting needs.
    `shared_tokens` vouches that no other run uses the run's tokens, though they are marked so. For a sweep, each arm is
    pruned and the tokens stay. Nothing goes unless `yes` is true, or is a function that returns true for what would go.
    """
    overrides = overrides or {}
    others = sorted(set(nest(overrides)) - {"keep"})
    if others:
        raise BadInputError(f"prune changes only `keep`, not `{others[0]}`.", "Try: --set keep.last=2")
    store = run_of(os.fspath(run))
    if not sweep_definitions(store):
        return prune_run(os.fspath(run), overrides, yes, for_export=for_export, shared_tokens=shared_tokens)
    if shared_tokens:
        raise BadInputError("A sweep's tokens go only with the whole sweep.", "Leave --shared-tokens out.")
    return prune_sweep(store, overrides, yes, for_export=for_export)


def delete(run: Path, *, shared_tokens: bool = False, yes: Confirm = False) -> Removal:
    """Deletes a run or a sweep, also a damaged one. Where it is gone already, `found` is false.

    `shared_tokens` vouches that no other run uses its tokens, though they are marked so. Nothing goes unless `yes` is
    true, or is a function that returns true for what would go.
    """
    store = run_of(os.fspath(run))
    if sweep_definitions(store):
        return delete_sweep(store, yes, shared_tokens=shared_tokens)
    return delete_run(store, yes, shared_tokens=shared_tokens)
