"""A stand-in for the Hugging Face Hub, which serves one data set through the calls that `HfFileSystem` makes."""

import hashlib
import http.server
import json
import re
from contextlib import contextmanager
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from .loopback import http_server

NAME = "someone/stories"


def entries(files):
    folders = {str(folder) for path in files for folder in PurePosixPath(path).parents} - {"."}
    listed = {path: {"type": "directory", "path": path, "oid": "0" * 40} for path in folders}
    for path, content in files.items():
        listed[path] = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    return listed


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path = unquote(url.path)
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.reply({"error": "Invalid credentials"}, 401, {"X-Error-Code": "RepoNotFound"})
        if re.fullmatch(f"/api/datasets/{NAME}(/revision/main)?", path):
            return self.reply({"id": NAME, "sha": "0" * 40})
        if match := re.fullmatch(f"/api/datasets/{NAME}/tree/main/?(.*)", path):
            inside = "/?.+" if "recursive=true" in url.query.lower() else "/?[^/]+"
            pattern = re.escape(f"{match[1]}/" if match[1] else "") + inside
            found = [entry for name, entry in entries(files).items() if re.fullmatch(pattern, name)]
            return self.reply(found) if found else self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        if match := re.fullmatch(f"/datasets/{NAME}/resolve/main/(.+)", path):
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
            return self.reply(files[match[1]][int(first) : int(last) + 1 if last else None], 206)
        return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        asked = json.loads(body) if body.startswith("{") else parse_qs(body)
        self.reply([entry for name, entry in entries(self.server.files).items() if name in asked["paths"]])

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def hub_serving(files, token=None):
    """Yields its address. `files` may be changed meanwhile."""
    with http_server(Handler) as server:
        server.files, server.token = files, token
        yield f"http://127.0.0.1:{server.server_port}"
