"""What a run is called in Prefect, in reports and in other people's tools."""

import hashlib
import re

from ...core.text import printable


def label(url: str) -> str:
    """The last part of its URL, or the last two where that is only `run`."""
    parts = printable(url).partition("?")[0].rstrip("/").split("/")
    return "/".join(parts[-2:] if parts[-1] == "run" else parts[-1:])


def key(url: str) -> str:
    """Differs from run to run, and has only what Prefect allows in a key."""
    words = re.findall("[a-z0-9]+", label(url).lower())
    return "-".join([*words, hashlib.sha256(url.encode(errors="replace")).hexdigest()[:6]])[-60:].lstrip("-")
