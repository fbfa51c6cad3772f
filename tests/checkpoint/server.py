"""A web server on the loopback interface: a folder's files, also as the hub's ``org/name``."""

import hashlib
import io
import json
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

COMMIT = "c0ffee" + "0" * 34

_API = re.compile(r"/api/\w+/(?:org/)?name(?:/(revision|tree)/([^/?]+))?(?:\?.*?(?:page=(\d+))?)?")
_RESOLVE = re.compile(r"(?:/datasets)?/(?:org/)?name/resolve/[^/]+")


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_head(self):
        server = self.server
        server.requests.append((self.command, self.path))
        if self.path.startswith("/api/") and "/name" not in self.path:
            return self.answer(404)
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self.answer(fault)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        if special := server.special(self):
            return self.answer(*special)
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401)
        if api := _API.fullmatch(self.path):
            return self.answer_as_hub(api[1], unquote(api[2] or "main"), int(api[3] or 0))
        self.path = _RESOLVE.sub("", self.path)
        file = Path(self.translate_path(self.path))
        if not file.is_file():
            return super().send_head() if server.lists_folders else self.answer(404)
        data = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": server.commit}
        if not server.sends_tags:
            headers = {"Last-Modified": self.date_time_string(file.stat().st_mtime)}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not span or not server.serves_ranges:
            return self.answer(200, data, headers)
        if not data:
            return self.answer(416, b"", {**headers, "Content-Range": "bytes */0"})
        start = int(span[1])
        last = min(int(span[2]), len(data) - 1, start + server.longest_range - 1)
        headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        return self.answer(206, data[start : last + 1], headers, hang_up=fault == "hang up")

    def answer_as_hub(self, what, revision, page):
        server = self.server
        if revision not in ("main", "v1", "refs/convert/x", server.commit):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if what != "tree":
            return self.answer(200, json.dumps({"id": "org/name", "sha": server.commit}).encode())
        tree = [
            {"type": "file", "path": str(file.relative_to(server.folder)), "oid": "0"}
            | {"size": file.stat().st_size}
            for file in sorted(server.folder.rglob("*"))
            if file.is_file()
        ]
        following = f"{server.url}{self.path.partition('?')[0]}?page={page + 1}"
        headers = {"Link": f'<{following}>; rel="next"'} if tree[(page + 1) * 1000 :] else {}
        return self.answer(200, json.dumps(tree[page * 1000 :][:1000]).encode(), headers)

    def answer(self, status, body=b"", headers=None, hang_up=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.server.bytes_sent += len(body) * (self.command == "GET")
        return io.BytesIO(body[: len(body) // 2] if hang_up else body)


class Server(ThreadingHTTPServer):
    """``faults`` holds, for the next requests, a status, ``answer``'s arguments or "hang up"."""

    request_queue_size = 64
    serves_ranges = lists_folders = sends_tags = True
    longest_range = 1 << 40
    token = None
    commit = COMMIT

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults, self.bytes_sent = [], [], 0
        self.special = lambda request: None  # It may return ``answer``'s arguments.

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.


@contextmanager
def serving(folder):
    with Server(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
