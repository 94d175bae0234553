"""A file server on loopback, which also stands in for the Hugging Face Hub."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants


@pytest.fixture
def server(monkeypatch):
    """Serves `files`: for each name, the bytes that it has and the length that is announced.

    It sends at most `per_request` bytes, and then stays silent until the client leaves if it `stalls`.
    """
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (file := files.get(self.path[1:].partition("?")[0])) is None:
                return self.send_error(404)
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if running.has_ranges else 0
            running.starts.append(start)
            if start >= file[1]:
                return self.send_error(416)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(file[1] - start))
            self.end_headers()
            self.wfile.write(file[0][start:][: running.per_request])
            if running.stalls:
                self.rfile.read()

        def log_message(self, *args):
            pass

    def loopback_only(host, *args, resolve=socket.getaddrinfo, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"A download was aimed at {host}.")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.has_ranges, running.stalls, running.per_request, running.starts = True, False, None, []
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        running.files, running.url = files, f"http://127.0.0.1:{running.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        yield running
        running.shutdown()
