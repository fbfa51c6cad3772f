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

COMMIT = "c0ffee" + "0" * 34


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_head(self):
        server = self.server
        server.requests.append((self.command, self.path))
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self.answer(fault)
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401)
        if re.match(r"/api/models/org/name(/revision/(main|v1))?(\?|$)", self.path):
            files = [f for f in server.folder.rglob("*") if f.is_file()]
            siblings = [{"rfilename": f.relative_to(server.folder).as_posix()} for f in files]
            info = {"id": "org/name", "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        self.path = re.sub(f"^/org/name/resolve/(main|v1|{COMMIT})", "", self.path)
        file = Path(self.translate_path(self.path))
        if not file.is_file():
            return super().send_head() if server.lists_folders else self.answer(404)
        data = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not span or not server.serves_ranges:
            return self.answer(200, data, headers)
        if not data:
            return self.answer(416, b"", {**headers, "Content-Range": "bytes */0"})
        start, last = int(span[1]), min(int(span[2]), len(data) - 1)
        headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        return self.answer(206, data[start : last + 1], headers, hang_up=fault == "hang up")

    def answer(self, status, body=b"", headers=None, hang_up=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.bytes_sent += len(body)
        return io.BytesIO(body[: len(body) // 2] if hang_up else body)


class Server(ThreadingHTTPServer):
    """``faults`` holds, for the next requests, a status to answer with or ``"hang up"``."""

    request_queue_size = 64
    serves_ranges = lists_folders = True
    token = None

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults, self.bytes_sent = [], [], 0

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
