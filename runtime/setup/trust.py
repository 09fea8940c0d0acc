"""Decides whose Python code may run.

A run stores the source of its network, so anyone who can write to its bucket could run code on every machine that
resumes it. Code therefore runs unasked only if a config file on this machine names it. Any other needs --trust-code.
"""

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
    """Returns the network's source code, or None if there is none or the run's stored copy is used."""
    state = target.head.state
    stored = state.plan.network_source if state and state.plan else None
    if target.config.model.transformers:
        # A published model's code is not the user's own, even in a folder on this machine.
        source = target.start.network_source if target.start else None
        if will_run and source:
            require_trust(str(target.config.init_from), trust_code)
        elif will_run and stored and not target.start:
            require_trust(target.store.url, trust_code)
        return source

    factory = target.config.model.factory
    if not factory:
        return None
    path = factory.rpartition(":")[0]
    given = target.given.get("model")
    is_named = isinstance(given, dict) and "factory" in given
    is_own = False
    if not is_named and target.start and target.start.network_source:
        source = target.start.network_source
    elif (is_named or not stored) and urls.is_local_file(path):
        source = Path(path).read_bytes()
        is_own = target.factory_is_in_own_config
    elif stored:
        source = None
    else:
        raise BadInputError(f"There is no file at {path} on this machine.", "Correct model.factory.")
    if will_run and not is_own:
        require_trust(path if source and is_named else target.store.url, trust_code)
    return source


def require_same_code(state: RunState, source: bytes | None) -> None:
    """Refuses code that differs from that of the latest commit, for `hardware.strict_code`."""
    machine = state.machine
    if not machine:
        return
    edited = source is not None and hashlib.sha256(source).hexdigest() != machine.network_sha256
    if edited or machine.code_sha256 != code_sha256():
        raise BadInputError(
            f"The source of {state.config.model.factory if edited else 'Milepost'} has changed since the last commit.",
            "Restore it. Or accept the change by training one chunk with --set hardware.strict_code=false "
            "--stop-after-chunks 1. The check then holds the run to the new code, once it is switched on again.",
        )
