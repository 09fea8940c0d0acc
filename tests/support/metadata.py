"""A stand-in, on loopback, for the metadata services of three clouds. It refuses what they document as refused."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MetadataService:
    def __init__(self):
        self.preempted, self.polls = False, 0
        self.announced = []
        """Azure also lists these events for our machine, each a type and its NotBefore."""
        self.is_for = lambda caller: True
        """This says whether the notice is for a caller, which is known by its connection."""
        self.may_answer = threading.Event()
        self.may_answer.set()
        service = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self):
                service.may_answer.wait()
                status, text = service._answer(self.command, self.path, self.headers, self.client_address)
                self.send_response(status)
                self.send_header("Content-Length", str(len(text)))
                self.end_headers()
                self.wfile.write(text.encode())

            do_PUT = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.may_answer.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, method, path, headers, caller):
        preempted = self.is_for(caller) and self.preempted
        match method, path:
            case "PUT", "/latest/api/token" if headers["X-aws-ec2-metadata-token-ttl-seconds"]:
                return 200, "a-token"
            case "GET", "/latest/meta-data/spot/instance-action" if headers["X-aws-ec2-metadata-token"] == "a-token":
                self.polls += 1
                return (200, '{"action": "terminate", "time": "2030-01-01T08:22:00Z"}') if preempted else (404, "")
            case "GET", "/computeMetadata/v1/instance/preempted" if headers["Metadata-Flavor"] == "Google":
                self.polls += 1
                return 200, "TRUE" if preempted else "FALSE"
            case "GET", "/metadata/scheduledevents?api-version=2020-07-01" if headers["Metadata"] == "true":
                self.polls += 1
                soon = formatdate(time.time() + 30, usegmt=True)
                events = [("Freeze", soon, "ours"), ("Preempt", soon, "another")]
                events += [(kind, not_before, "ours") for kind, not_before in self.announced]
                if preempted:
                    events.append(("Preempt", soon, "ours"))
                listed = [{"EventType": kind, "NotBefore": when, "Resources": [name]} for kind, when, name in events]
                return 200, json.dumps({"Events": listed})
            case "GET", "/metadata/instance/compute/name?api-version=2021-02-01&format=text" if headers["Metadata"]:
                return 200, "ours"
        return 403, ""
