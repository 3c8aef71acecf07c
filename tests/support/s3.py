"""A real S3 server on loopback, and a proxy in front of it that fails on demand."""

import contextlib
import http.client
import secrets
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.processes import wait_for


def free_port():
    """Below the range from which the kernel hands out ports, so it stays free until it is used."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def moto_server():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: is_listening(port))
            yield port
        finally:
            server.kill()


class _Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self._read_body()
        verdict = self.server.bucket.judge(self.command, self.path)
        if verdict == "drop":
            self.close_connection = True
        elif verdict == "503":
            self._answer(503, [], b"<Error><Code>SlowDown</Code></Error>")
        elif verdict == "cut":  # the store keeps half of the upload, and the client hears nothing
            self._forward(body[: len(body) // 2])
            self.close_connection = True
        else:
            self._answer(*self._forward(body))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _forward(self, body):
        dropped = ("content-length", "transfer-encoding", "expect")
        headers = {k: v for k, v in self.headers.items() if k.lower() not in dropped}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.bucket.server_port)
        with contextlib.closing(connection):
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        headers = {k.lower(): v for k, v in headers if k.lower() != "connection"}
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        """Quiet."""


class _Server(ThreadingHTTPServer):
    def server_bind(self):
        self.socket.bind(self.server_address)  # HTTPServer's own would look up a host name

    def handle_error(self, *_):
        """Tests kill clients in mid-request."""


class Bucket:
    """Set `judge(method, path)` to return "503", "cut" or "drop" for requests that should fail."""

    def __init__(self, server_port):
        self.server_port = server_port
        self.name = f"bucket-{secrets.token_hex(4)}"
        self.heal()
        self._proxy = _Server(("127.0.0.1", 0), _Proxy)
        self._proxy.bucket = self

    def heal(self):
        self.judge = lambda method, path: None

    def uri(self, key, credentials="", direct=False):
        port = self.server_port if direct else self._proxy.socket.getsockname()[1]
        return f"s3://{credentials}{self.name}/{key}?endpoint_override=127.0.0.1:{port}&scheme=http"

    def __enter__(self):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server_port)
        ) as server:
            server.request("PUT", f"/{self.name}")
            assert server.getresponse().status == 200
        threading.Thread(target=self._proxy.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._proxy.shutdown()
        self._proxy.server_close()
