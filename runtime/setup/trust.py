"""Decides whose code may run: a file that the user's own config names, or else only on request."""

import hashlib
import os
from pathlib import Path

from ...core.errors import BadInputError
from ...core.source_hash import code_sha256
from ...storage.run.state import RunState
from ...storage.store import urls
from .target import Target

TRUST_VARIABLE = "MILEPOST_TRUST_CODE"


def require_trust(what: str, trust_code: bool) -> None:
    if not trust_code and os.environ.get(TRUST_VARIABLE) != "1":
        raise BadInputError(
            f"This would run Python code from {what}.",
            f"If you trust everyone who can write there, add --trust-code, or set {TRUST_VARIABLE}=1 for a worker.",
        )


def network_source(target: Target, *, trust_code: bool, will_run: bool) -> bytes | None:
    """The source of `model.factory` where the caller names it. None if the run's stored source serves."""
    state = target.head.state
    stored = state.plan.network_source if state and state.plan else None
    if target.config.model.transformers:
        # A published model's code is not the user's own, even in a folder on this machine.
        source = target.start.network_source if target.start else None
        if will_run and (source if target.start else stored):
            require_trust(str(target.config.init_from) if source else target.store.url, trust_code)
        return source
    if not (factory := target.config.model.factory):
        return None
    path = factory.rpartition(":")[0]
    named = isinstance(model := target.given.get("model"), dict) and "factory" in model
    if not named and target.start and target.start.network_source:
        source, own = target.start.network_source, False
    elif (named or not stored) and urls.is_local_file(path):
        source, own = Path(path).read_bytes(), target.names_own_code
    elif stored:
        source, own = None, False
    else:
        raise BadInputError(f"There is no file at {path} on this machine.", "Correct model.factory.")
    if will_run and not own:
        require_trust(path if source and named else target.store.url, trust_code)
    return source


def require_same_code(state: RunState, source: bytes | None) -> None:
    if not (machine := state.machine):
        return
    edited = source is not None and hashlib.sha256(source).hexdigest() != machine.network_sha256
    if edited or machine.code_sha256 != code_sha256():
        raise BadInputError(
            f"The source of {state.config.model.factory if edited else 'Milepost'} has changed since the last commit.",
            "Restore it. Or accept the change by training one chunk with --set hardware.strict_code=false "
            "--stop-after-chunks 1. The check then holds the run to the new code, once it is switched on again.",
        )
