"""Records as JSON files that can be checked when they are read.

`seal` adds the format version and the SHA-256 of the content, and `unseal` checks both. That tells apart two cases that
need opposite treatment: a damaged file may be passed over, but a file from a newer release must stop this one.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError

from ...core.errors import BadInputError, DamagedError
from ...core.records import Record

FORMAT_VERSION = 3
"""The newest format that this release can read."""

R = TypeVar("R", bound=Record)


def digest_of(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def seal(record: Record) -> bytes:
    content = {"format_version": record.format_version, **record.model_dump(mode="json")}
    return json.dumps({**content, "content_sha256": digest_of(content)}, separators=(",", ":")).encode()


def unseal(data: bytes, kind: type[R], url: str, upgrade: Callable[[dict[str, Any]], Any] | None = None) -> R:
    """Parses what `seal` wrote. `url` names the file in errors. `upgrade` brings older JSON up to date."""
    damaged = DamagedError(f"{url} is damaged: it fails its own hash.", "Restore it from a copy.")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(content, dict):
        raise damaged
    # The version comes first: refusing a damaged file loses nothing, but passing over a newer one would.
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise _too_new(url, f"has format version {version}, and this Milepost reads up to {FORMAT_VERSION}")
    stored_digest = content.pop("content_sha256", None)
    if stored_digest != digest_of(content):
        raise damaged
    try:
        return kind.model_validate(upgrade(content) if upgrade else content)
    except ValidationError as error:
        location = error.errors()[0]["loc"]
        key = ".".join(str(part) for part in location)
        raise _too_new(url, f"is intact, but this Milepost does not understand its `{key}`") from None


def _too_new(url: str, problem: str) -> BadInputError:
    return BadInputError(f"{url} {problem}.", "It was written by a newer release: upgrade Milepost.")
