"""A small S3 server on loopback, which adds 30 ms to each request and counts what it sends.

It serves a folder, whose sub-folders are the buckets. It stands in for moto, which would take most
of a small machine's CPU, and so decide the race.
"""

import contextlib
import functools
import multiprocessing
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

LATENCY = 0.030
BUCKET = "bucket"
_PAGE = 1000  # keys in a listing, as S3 gives


@functools.cache
def _keys(folder: Path) -> list[tuple[str, int]]:
    """Listed once, since the data does not change while it is served."""
    files = (file for file in folder.rglob("*") if file.is_file())
    return sorted((str(file.relative_to(folder)), file.stat().st_size) for file in files)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any

    def do_GET(self) -> None:
        time.sleep(LATENCY)
        url = urlsplit(self.path)
        path = self.server.root / unquote(url.path).lstrip("/")
        if path.parent == self.server.root:
            self._list(path, {key: values[0] for key, values in parse_qs(url.query).items()})
        elif path.is_file():
            self._send(path)
        else:
            self._answer(404, b"<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def do_PUT(self) -> None:
        """The bucket is read-only, as a public one is."""
        self.close_connection = True
        self._answer(403, b"<Error><Code>AccessDenied</Code></Error>")

    def _send(self, path: Path) -> None:
        start, stop = 0, (size := path.stat().st_size)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Last-Modified", formatdate(0, usegmt=True))
        self.send_header("ETag", '"0"')
        self.end_headers()
        if self.command == "GET":
            with self.server.sent.get_lock():
                self.server.sent.value += stop - start
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)

    def _list(self, bucket: Path, query: dict[str, str]) -> None:
        prefix, items = query.get("prefix", ""), {}
        for key, size in (item for item in _keys(bucket) if item[0].startswith(prefix)):
            below, slash, _ = key.removeprefix(prefix).partition("/")
            is_folder = slash and "delimiter" in query
            items[f"{prefix}{below}/" if is_folder else key] = None if is_folder else size
        start = int(query.get("continuation-token", 0))
        stop = start + min(int(query.get("max-keys", _PAGE)), _PAGE)
        page = [
            f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
            if size is None
            else f"<Contents><Key>{escape(key)}</Key><Size>{size}</Size><ETag>0</ETag>"
            "<LastModified>1970-01-01T00:00:00.000Z</LastModified></Contents>"
            for key, size in list(items.items())[start:stop]
        ]
        more = f"<IsTruncated>{str(stop < len(items)).lower()}</IsTruncated>"
        more += f"<NextContinuationToken>{stop}</NextContinuationToken>" * (stop < len(items))
        body = f"<KeyCount>{len(page)}</KeyCount>{more}{''.join(page)}"
        self._answer(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *_: Any) -> None:
        """Quiet."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # HTTPServer's own would look up a host name

    def handle_error(self, *_: Any) -> None:
        """Clients are killed in mid-request."""


@dataclass
class Bucket:
    port: int
    sent: Any  # the bytes of files so far, in shared memory

    def uri(self, key: str) -> str:
        return f"s3://{BUCKET}/{key}?endpoint_override=127.0.0.1:{self.port}&scheme=http"


@contextlib.contextmanager
def serving(root: Path) -> Iterator[Bucket]:
    forks = multiprocessing.get_context("fork")
    with _Server(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(root=root, sent=(sent := forks.Value("q", 0)))
        process = forks.Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield Bucket(server.socket.getsockname()[1], sent)
        finally:
            process.kill()
