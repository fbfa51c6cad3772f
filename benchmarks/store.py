"""A slow object store on the loopback interface, in a process of its own.

It sleeps far more than it computes, so its limits, and not the machine's, set the times.
"""

import multiprocessing
import re
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from benchmarks.measure import MIB

LATENCY = 0.02  # seconds before each answer
CONNECTION_RATE = 2 * MIB  # bytes a second
TOTAL_RATE = 16 * MIB
_PACKET = 64 << 10


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        file, span = self._answer()
        if not span:
            return
        with file.open("rb") as source:
            source.seek(span.start)
            due = time.monotonic()
            for start in span[::_PACKET]:
                packet = source.read(min(_PACKET, span.stop - start))
                due = max(due + len(packet) / CONNECTION_RATE, self.server.reserve(len(packet)))
                time.sleep(max(0, due - time.monotonic()))
                self.wfile.write(packet)

    def _answer(self):
        """Send the headers, and return the file and the bytes of it that are asked for."""
        time.sleep(LATENCY)
        with self.server.lock:
            self.server.counts.requests.value += 1
        file, span = Path(self.translate_path(urlsplit(self.path).path)), range(0)
        if not file.is_file():
            self.send_response(404)
        else:
            span = range(size := file.stat().st_size)
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if asked else 200)
            self.send_header("ETag", f'"{file.stat().st_mtime_ns}"')
            if asked:
                span = span[int(asked[1]) : int(asked[2]) + 1]
                self.send_header("Content-Range", f"bytes {span[0]}-{span[-1]}/{size}")
        self.send_header("Content-Length", str(len(span)))
        self.end_headers()
        return file, span


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder, counts):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.counts, self.lock, self._busy_until = counts, threading.Lock(), 0

    def reserve(self, size):
        """When the line that all connections share will have carried so many more bytes."""
        with self.lock:
            self.counts.bytes.value += size
            self._busy_until = max(self._busy_until, time.monotonic()) + size / TOTAL_RATE
            return self._busy_until


@contextmanager
def serving(folder):
    """Yield its ``url``, and the ``bytes`` and ``requests`` that it has served, as ``.value``."""
    forking = multiprocessing.get_context("fork")
    store = SimpleNamespace(bytes=forking.RawValue("q"), requests=forking.RawValue("q"))
    with _Server(folder, store) as server:
        store.url = f"http://127.0.0.1:{server.server_port}"
        process = forking.Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield store
        finally:
            process.kill()
            process.join()
