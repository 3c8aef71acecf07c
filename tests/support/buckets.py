"""Servers for S3 and GCS on loopback, and a proxy in front of them that fails on demand."""

import contextlib
import http.client
import json
import secrets
import socket
import subprocess
import sys
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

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
def object_store_server(scheme):
    port = free_port()
    program = Path(__file__).with_name({"s3": "s3_server.py", "gs": "gcs_server.py"}[scheme])
    command = [sys.executable, "-P", program, str(port)]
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
        bucket, dropped = self.server.bucket, ("content-length", "transfer-encoding", "expect")
        headers = {k: v for k, v in self.headers.items() if k.lower() not in dropped}
        verdict = bucket.judge(self.command, urllib.parse.unquote(self.path))
        if verdict in ("late", "twice"):
            bucket.delayed.append((self.command, self.path, body, headers))
        if verdict in ("drop", "late"):
            self.close_connection = True
        elif verdict == "503":
            self._answer(503, [], b"<Error><Code>SlowDown</Code></Error>")
        elif verdict == "cut":
            bucket.ask_server(self.command, self.path, body[: len(body) // 2], headers)
            self.close_connection = True
        else:
            self._answer(*bucket.ask_server(self.command, self.path, body, headers))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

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
    """A new bucket, with a proxy. `judge(method, path)` may give a request one of these fates:

    "503" and "drop" fail it. "cut" stores half of an upload, and the client hears nothing.
    "late" fails it now, and "twice" serves it now; either lands when `deliver` is called.
    """

    def __init__(self, scheme, server_port):
        self.scheme = scheme
        self.server_port = server_port
        self.name = f"bucket-{secrets.token_hex(4)}"
        self.delayed = []
        self._downloads = {}
        self.heal()
        self._proxy = _Server(("127.0.0.1", 0), _Proxy)
        self._proxy.bucket = self

    def heal(self):
        self.judge = lambda method, path: None

    def deliver(self):
        """Let the delayed requests land, the oldest last. Returns how many there were."""
        requests, self.delayed = self.delayed, []
        for request in reversed(requests):
            self.ask_server(*request)
        return len(requests)

    def uri(self, key, credentials="", proxied=False):
        """Use a proxied gs:// only in another process: its reader waits while it holds the GIL."""
        port = self._proxy.socket.getsockname()[1] if proxied else self.server_port
        user = "anonymous@" if self.scheme == "gs" else credentials
        query = f"endpoint_override=127.0.0.1:{port}&scheme=http"
        return f"{self.scheme}://{user}{self.name}/{key}?{query}"

    def ask_server(self, method, path, body=None, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self.server_port)
        with contextlib.closing(connection):
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()

    def objects(self):
        """Every object's bytes by its key, with the empty objects that stand for folders."""
        if self.scheme == "s3":
            listing = ElementTree.fromstring(self._ask("GET", f"/{self.name}?list-type=2"))
            items = listing.findall("{*}Contents")
            versions = [(item.findtext("{*}Key"), item.findtext("{*}ETag")) for item in items]
            path = f"/{self.name}/{{}}"
        else:
            items = json.loads(self._ask("GET", f"/storage/v1/b/{self.name}/o")).get("items", ())
            versions = [(item["name"], item["md5Hash"]) for item in items]
            path = f"/storage/v1/b/{self.name}/o/{{}}?alt=media"
        for key, tag in versions - self._downloads.keys():
            self._downloads[key, tag] = self._ask("GET", path.format(self._quoted(key)))
        return {key: self._downloads[key, tag] for key, tag in versions}

    def delete(self, key):
        assert self.scheme == "s3"
        self._ask("DELETE", f"/{self.name}/{self._quoted(key)}")

    def put(self, key, data):
        """One object and nothing else, where Arrow would refuse a key that ends in a slash."""
        key, headers = self._quoted(key), {"Content-Type": "application/octet-stream"}
        if self.scheme == "s3":
            self._ask("PUT", f"/{self.name}/{key}", data, headers)
        else:
            path = f"/upload/storage/v1/b/{self.name}/o?uploadType=media&name={key}"
            self._ask("POST", path, data, headers)

    def _quoted(self, key):
        return urllib.parse.quote(key, safe="/" if self.scheme == "s3" else "")

    def _ask(self, method, path, body=None, headers=()):
        signed = {"Authorization": "test", **dict(headers)}  # moto only checks that there is one
        status, _, answer = self.ask_server(method, path, body, signed)
        assert status in (200, 204), answer
        return answer

    def __enter__(self):
        as_json = {"Content-Type": "application/json"}
        creation = {
            "s3": ("PUT", f"/{self.name}"),
            "gs": ("POST", "/storage/v1/b", json.dumps({"name": self.name}), as_json),
        }
        self._ask(*creation[self.scheme])
        threading.Thread(target=self._proxy.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._proxy.shutdown()
        self._proxy.server_close()
