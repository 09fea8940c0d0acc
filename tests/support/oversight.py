"""A webhook on loopback, a holder that is killed, and a store that has grown old."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from milepost.storage.run import control
from milepost.storage.run.ledger import Writer, open_run
from milepost.storage.store import open_store

SECRET = "hook-secret-7f3a"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.answering.wait()
        if self.server.status == 200:
            self.server.messages.append(message)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


class Webhook(ThreadingHTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.messages, self.status, self.answering = [], 200, threading.Event()
        self.answering.set()
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET}"
        monkeypatch.setenv("MILEPOST_NOTIFY", f"{os.environ.get('MILEPOST_NOTIFY', '')} {self.url}")
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    @property
    def titles(self):
        return [message["title"].rpartition("/")[2] for message in self.messages]


@contextmanager
def killed_holder(run):
    """This process holds the run inside the block. After it, the claim is that of a machine that has gone silent."""
    head, state = open_run(store := open_store(str(run)))
    writer = Writer(store, head)
    stops = state.unclean_stops + bool(state.claim)
    claim = control.claim_for(writer.token).replace(host="spot")
    writer.append("claim", state.replace(claim=claim, phase="stopped", unclean_stops=stops))
    yield
    make_older(run, days=2 * control.SILENCE_SECONDS / 86_400)


def make_older(folder, days):
    for path in Path(folder).rglob("*"):
        os.utime(path, (moment := path.stat().st_mtime - days * 86_400, moment))
