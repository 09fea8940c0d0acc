"""Keeps secrets out of a flow's parameters, which Prefect stores and shows.

A flow that is called in this process is refused before Prefect sees its parameters. Those of a deployment are on the
server before any code of ours runs, so there they are overwritten, and then the flow is refused.
"""

from contextlib import suppress
from typing import Any

from ..core.config.storage_options import redact_options
from ..core.redaction import redact_url
from ..storage.store import urls
from .reporters import current_flow_run
from .server import PrefectUnavailableError, short_timeout_client


def redact_parameters(value: Any, key: str = "") -> Any:
    """Returns `value` with its secrets hidden. `key` is where it stands, as in overrides.data.train."""
    names = key.split(".")
    if "prompts" in names:  # A prompt is text for the model, and any URL in it is never opened.
        return value
    if "storage_options" in names and not isinstance(value, dict):
        return redact_options({key: value})[key]
    if isinstance(value, dict):
        return {name: redact_parameters(child, f"{key}.{name}") for name, child in value.items()}
    if isinstance(value, list):
        return [redact_parameters(child, key) for child in value]
    if isinstance(value, tuple):
        return tuple(redact_parameters(child, key) for child in value)
    return redact_url(value) if isinstance(value, str) else value


def refuse_secret_parameters(parameters: object) -> None:
    if redact_parameters(parameters) != parameters:
        raise urls.secret_in_url_error("A parameter")


def erase_secret_parameters() -> None:
    """Overwrites the current flow run's parameters on the server and raises, if they hold a secret."""
    flow_run = current_flow_run()
    redacted = redact_parameters(flow_run.parameters)
    if redacted != flow_run.parameters:
        with suppress(PrefectUnavailableError), short_timeout_client() as client:
            client.update_flow_run(flow_run.id, parameters=redacted)
        raise urls.secret_in_url_error("A parameter")
