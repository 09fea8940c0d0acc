"""Hands one message to Apprise, in a process of its own.

Apprise and its HTTP client quote URLs, which are secrets, in their logs and errors, and they may hang. So this file is
run as a script with a timeout. It gets the URL on its standard input, and nothing that it prints is kept.
"""

import json
import subprocess
import sys

_TIMEOUT_SECONDS = 60
"""Far longer than a service takes to answer, so only a process that hangs is killed."""


def notify(url: str, *message: str) -> bool:
    """`message` is a body, a title and a level. Without one, this only says whether Apprise can read the URL."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", __file__],  # -P keeps the modules beside this file from shadowing others.
            input=json.dumps([url, *message]).encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_SECONDS,
        )
    except (subprocess.TimeoutExpired, OSError):
        return False
    return result.returncode == 0


def _send_from_stdin() -> bool:
    import apprise

    url, *message = json.load(sys.stdin)
    sender = apprise.Apprise(asset=apprise.AppriseAsset(app_id="Milepost"))
    if not sender.add(url):
        return False
    if not message:
        return True
    arguments = dict(zip(("body", "title", "notify_type"), message, strict=False))
    return bool(sender.notify(**arguments, body_format="text"))


if __name__ == "__main__":
    sys.exit(0 if _send_from_stdin() else 1)
