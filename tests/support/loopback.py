import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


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
