"""A stand-in for Google Cloud Storage's JSON API, on loopback. It has the calls that Milepost makes, and no more."""

import base64
import json
import secrets
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

PAGE = 20  # The service's is 1,000. A small one has every long listing take several.


class Refusal(Exception):
    """Its arguments are a status and a message."""


class GcsStandIn(ThreadingHTTPServer):
    bucket, root, request_queue_size = "milepost", "gs://milepost", 64

    def __init__(self, _folder=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"STORAGE_EMULATOR_HOST": self.url}
        self.objects, self.sessions, self.lock = {}, {}, threading.Lock()
        self.refusals = []
        """The next requests for objects get these."""
        self.settings = {}
        """The bucket's own resource. With None, it is refused, as it is to an account that may only use objects."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that is killed resets its connections."""

    def find(self, name):
        if name not in self.objects:
            raise Refusal(404, f"No such object: {self.bucket}/{name}")
        return self.objects[name]

    def insert(self, name, data, query):
        if query.get("ifGenerationMatch") == "0" and name in self.objects:
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
        resource = {"name": name, "bucket": self.bucket, "size": str(len(data)), "timeCreated": now, "updated": now}
        resource["crc32c"] = base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()
        self.objects[name] = data, resource
        return resource

    def page(self, query):
        prefix, after = query.get("prefix", ""), query.get("pageToken", "")
        delimiter = query.get("delimiter", "\0")
        below = (name.removeprefix(prefix).partition(delimiter) for name in self.objects if name.startswith(prefix))
        names = sorted({name for part, slash, _ in below if (name := prefix + part + slash) > after})
        found = {
            "items": [self.objects[name][1] for name in names[:PAGE] if name == prefix or not name.endswith("/")],
            "prefixes": [name for name in names[:PAGE] if name != prefix and name.endswith("/")],
            "nextPageToken": names[PAGE - 1] if len(names) > PAGE else None,
        }
        return {key: value for key, value in found.items() if value}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:
            return
        try:
            with self.server.lock:
                if self.server.refusals and "/o" in self.path:  # The client also asks about the bucket, by itself.
                    raise self.server.refusals.pop(0)
                status, reply, headers = self._answer(body)
        except Refusal as refusal:
            status, message = refusal.args
            reply, headers = {"error": {"code": status, "message": message}}, {}
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_DELETE = do_GET

    def _answer(self, body):
        server, url = self.server, urlsplit(self.path)
        query, (bucket, *rest) = dict(parse_qsl(url.query)), map(unquote, url.path.partition("/b/")[2].split("/"))
        if bucket != server.bucket:
            raise Refusal(404, "The specified bucket does not exist.")
        match self.command, query.get("uploadType"), rest:
            case "POST", "multipart", ["o"]:
                _, about, content, _ = body.split(b"--" + self.headers.get_boundary().encode())
                name, data = json.loads(about.partition(b"\r\n\r\n")[2])["name"], content.partition(b"\r\n\r\n")[2][:-2]
                return 200, server.insert(name, data, query), {}
            case "POST", "resumable", ["o"]:
                server.sessions[session := secrets.token_hex(8)] = json.loads(body)["name"]
                return 200, b"", {"Location": f"{server.url}{self.path}&upload_id={session}"}
            case "PUT", "resumable", ["o"]:
                return 200, server.insert(server.sessions.pop(query["upload_id"]), body, query), {}
            case "POST", None, ["o", source, "rewriteTo", "b", _, "o", target]:
                size = (resource := server.insert(target, server.find(source)[0], query))["size"]
                return 200, {"done": True, "resource": resource, "totalBytesRewritten": size, "objectSize": size}, {}
            case "GET", None, []:
                if server.settings is None:
                    raise Refusal(403, "The account does not have storage.buckets.get access.")
                return 200, {"name": bucket, **server.settings}, {}
            case "GET", None, ["o"]:
                return 200, server.page(query), {}
            case "GET", None, ["o", name]:
                data, resource = server.find(name)
                return self._media(data) if query.get("alt") == "media" else (200, resource, {})
            case "DELETE", None, ["o", name]:
                server.find(name)
                del server.objects[name]
                return 204, b"", {}
        raise Refusal(400, f"The stand-in lacks {self.command} {self.path}.")

    def _media(self, data):
        if "Range" not in self.headers:
            return 200, data, {}
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        if int(first) >= len(data):
            raise Refusal(416, "The requested range cannot be satisfied.")
        part = data[int(first) : int(last or len(data)) + 1]
        return 206, part, {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"}

    def log_message(self, *_):
        pass
