"""A file server on the loopback interface that can misbehave."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        fault = server.faults.pop(0) if server.faults else None
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted and fault != "no ranges" else 0
        server.requests.append((name, start))
        if name not in server.files or isinstance(fault, int):
            return self.send_error(fault or 404)
        content, kind = server.files[name], "application/octet-stream"
        if fault in ("page", "disguised page"):
            content, start, kind = b"\n<!DOCTYPE html><p>Quota exceeded", 0, "text/html" if fault == "page" else kind
        self.send_response(416 if start >= len(content) else 206 if start else 200)
        if start:
            span = "*" if start >= len(content) else f"{start}-{len(content) - 1}"
            self.send_header("Content-Range", f"bytes {span}/{len(content)}")
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content[start:])))
        self.end_headers()
        self.wfile.write(content[start : start + 1000 if fault == "drop" else None])

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Set `files`, by name, and `faults`, one for each coming request. `requests` notes each name and first byte."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests = {}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
