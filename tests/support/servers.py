"""An HTTP server on loopback that counts what it sends and fails on request. It can front an S3 server."""

import contextlib
import http.client
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def _from_disk(self, wanted):
        path = Path(self.server.root, unquote(self.path.partition("?")[0]).lstrip("/"))
        if path.is_dir():
            links = "".join(f'<a href="{name}">{name}</a>' for name in os.listdir(path))
            return 200, {"Content-Type": "text/html"}, links.encode()
        if not path.exists():
            return 404, {}, b""
        size, headers = path.stat().st_size, {"ETag": str(path.stat().st_mtime_ns)}
        if not wanted:
            data = b"" if self.command == "HEAD" else path.read_bytes()
            return 200, headers | {"Content-Length": size}, data
        first, last = map(int, re.findall(r"\d+", wanted))
        with path.open("rb") as file:
            data = os.pread(file.fileno(), last + 1 - first, first)
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{size}"}, data

    def _from_upstream(self, wanted, body):
        headers = {k: v for k, v in self.headers.items() if k.lower() not in ("range", "expect")}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, headers | ({"Range": wanted} if wanted else {}))
            answer = upstream.getresponse()
            return answer.status, dict(answer.getheaders()), answer.read()

    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self)
        wanted = None if fault == "no ranges" else self.headers.get("Range")
        if isinstance(fault, int):
            status, headers, data = fault, {}, b""
        else:
            status, headers, data = (
                self._from_upstream(wanted, body) if self.server.upstream else self._from_disk(wanted)
            )
        if fault == "no tag":
            headers.pop("ETag", None)
        data = data[: len(data) // 2] if fault == "short" else data
        self.send_response(status)
        length = headers.get("Content-Length", len(data)) if self.command == "HEAD" else len(data)
        skipped = ("content-length", "connection", "transfer-encoding", "date", "server")
        for name, value in headers.items():
            if name.lower() not in skipped and (fault != "short" or "checksum" not in name):
                self.send_header(name, value)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        if self.command != "HEAD":
            self.close_connection = fault == "drop"
            self.server.sent.append(len(data))
            self.wfile.write(data[: len(data) // 2] if fault == "drop" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(root=None, upstream=None):
    """Set `fault` to a function of a request: None, a status, "drop", "short", "no ranges" or "no tag"."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.root, server.upstream, server.sent, server.fault = root, upstream, [], lambda _: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
