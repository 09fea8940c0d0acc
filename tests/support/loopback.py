import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@contextmanager
def http_server(handler, tls=None):
    """Serves on a free port of loopback. It polls often, since shutting down waits for the next poll."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Gateway(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            fault = self.server.fault(len(self.server.requests), self)
            self.server.requests.append(f"{self.command} {self.path}")
        if fault == "hang up":
            return
        if isinstance(fault, int):
            return self.reply(fault, self.server.fault_headers, b"The gateway says no.")
        with closing(HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            content = reply.read()
        headers = {name: value for name, value in reply.getheaders() if name.lower() != "transfer-encoding"}
        self.reply(reply.status, headers, content, cut=fault == "cut")

    do_HEAD = do_POST = do_GET

    def reply(self, status, headers, content, cut=False):
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers.items()}
        for name, value in ({"Content-Length": len(content)} | headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if cut else content)


@contextmanager
def gateway_to(upstream):
    """Passes requests on to another server of the test's own.

    Its `fault` gets each request with its number, and may return a status, "hang up", or "cut" for half a reply.
    """
    with http_server(_Gateway) as server:
        server.upstream, server.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{server.server_port}"
        server.fault, server.fault_headers = lambda number, request: None, {}
        server.requests, server.lock = [], threading.Lock()
        yield server
