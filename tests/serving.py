"""A server on loopback that stands in for a corpus's host."""

import io
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


def packed(files):
    """A value that is a string makes a link to that place."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.SYMTYPE, data, b""
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return content.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.resumes else 0
        server.starts.append(start)
        self.send_response(server.status or (206 if start else 200))
        self.send_header("Content-Length", str(len(server.body) - start))
        self.end_headers()
        self.wfile.write(server.body[start:][: server.breaks_after])

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch, cache):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.starts, server.status, server.breaks_after, server.resumes = [], None, None, True
    server.url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("HARKEN_CACHE", str(cache))
    monkeypatch.setenv("no_proxy", "*")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
