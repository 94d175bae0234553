"""A file server on loopback, which also stands in for the Hugging Face Hub."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import close_session, constants

COMMIT = "a" * 40


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    """Serves `files`: for each name, the bytes that it has and the length that is announced.

    It sends at most `per_request` bytes, and then stays silent until the client leaves if it `stalls`.
    """
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (file := files.get(unquote(self.path[1:].partition("?")[0]))) is None:
                return self.send_error(404)
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if running.has_ranges else 0
            running.starts.append(start)
            if start >= file[1]:
                return self.send_error(416)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(file[1] - start))
            self.send_header("ETag", hashlib.sha256(file[0]).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "HEAD":
                return None
            self.wfile.write(file[0][start:][: running.per_request])
            if running.stalls:
                self.rfile.read()

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    def publish(name, folder, revision=None):
        """Answers for a data set as the Hub does: a description, a listing, and the files by commit."""
        own = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        about = json.dumps({"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in own]}).encode()
        tree = [{"type": "file", "path": p, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for p, c in own.items()]
        answers = {
            f"api/datasets/{name}/revision/{revision}" if revision else f"api/datasets/{name}": about,
            f"api/datasets/{name}/revision/{COMMIT}": about,
            f"api/datasets/{name}/tree/{COMMIT}": json.dumps(tree).encode(),
            **{f"datasets/{name}/resolve/{COMMIT}/{path}": content for path, content in own.items()},
        }
        files.update({path: (content, len(content)) for path, content in answers.items()})

    def loopback_only(host, *args, resolve=socket.getaddrinfo, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"A download was aimed at {host}.")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.has_ranges, running.stalls, running.per_request, running.starts = True, False, None, []
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        running.files, running.publish, running.url = files, publish, f"http://127.0.0.1:{running.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        close_session()  # its client has read the proxies of the environment
        yield running
        close_session()
        running.shutdown()
