"""Stored JSON. Every file names its format version and carries the hash of its own content."""

import hashlib
import json
from typing import Any, TypeVar

from pydantic import ValidationError

from ...core.errors import BadInputError, DamagedError
from ...core.records import Record

FORMAT_VERSION = 3
"""The newest that this release reads."""

R = TypeVar("R", bound=Record)


def digest_of(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def seal(record: Record) -> bytes:
    content = {"format_version": record.format_version, **record.model_dump(mode="json")}
    return json.dumps({**content, "content_sha256": digest_of(content)}, separators=(",", ":")).encode()


def unseal(data: bytes, kind: type[R], url: str) -> R:
    damaged = DamagedError(f"{url} is damaged: it fails its own hash.", "Restore it from a copy.")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(content, dict):
        raise damaged
    # The version comes first: refusing a damaged file loses nothing, but passing over a newer one would.
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise _too_new(url, f"has format version {version}, and this Milepost reads up to {FORMAT_VERSION}")
    if content.pop("content_sha256", None) != digest_of(content):
        raise damaged
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise _too_new(url, f"is intact, but this Milepost does not understand its `{key}`") from None


def _too_new(url: str, problem: str) -> BadInputError:
    return BadInputError(f"{url} {problem}.", "It was written by a newer release: upgrade Milepost.")
