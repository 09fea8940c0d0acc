"""Hands one message to Apprise, in a process of its own.

Apprise and its HTTP client quote URLs in their logs and errors, and may hang. So nothing that they print is kept.
"""

import json
import subprocess
import sys

_LONGEST_SECONDS = 60


def notify(url: str, *message: str) -> bool:
    """`message` is a body, a title and a level. Without one, this only says whether Apprise can read the URL."""
    try:
        sent = json.dumps([url, *message]).encode()
        quiet = subprocess.DEVNULL
        command = [sys.executable, "-P", __file__]
        return not subprocess.run(command, input=sent, stdout=quiet, stderr=quiet, timeout=_LONGEST_SECONDS).returncode
    except (subprocess.TimeoutExpired, OSError):
        return False


def _main() -> bool:
    import apprise

    url, *message = json.load(sys.stdin)
    target = apprise.Apprise(asset=apprise.AppriseAsset(app_id="Milepost"))
    parts = dict(zip(("body", "title", "notify_type"), message, strict=False))
    return bool(target.add(url) and (not parts or target.notify(**parts, body_format="text")))


if __name__ == "__main__":
    sys.exit(not _main())
