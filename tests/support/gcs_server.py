"""gcp-storage-emulator, made as strict as Google Cloud Storage. Run as a script, with a port."""

import io
import re
import sys
import threading
from http import HTTPStatus
from http.server import ThreadingHTTPServer

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.storage import Storage

_lenient_download = objects.download
_read_data = server._read_data
_one_at_a_time = threading.Lock()  # the emulator's storage has no locks


def _download(request, response, storage):
    try:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
    except NotFound:
        response.status = HTTPStatus.NOT_FOUND
        return
    start = re.match(r"bytes=(\d+)-", request.get_header("range", ""))
    if request.query.get("generation", [found["generation"]]) != [found["generation"]]:
        response.status = HTTPStatus.NOT_FOUND
    elif start and int(start[1]) >= int(found["size"]):
        response.status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
    else:
        _lenient_download(request, response, storage)


def _read_even_no_data(request, query):
    """The emulator fails on an empty upload that comes in a single request."""
    data = _read_data(request, query)
    return b"" if data is None and query.get("uploadType") == ["media"] else data


class _Handler(server.RequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        """The answer is sent outside the lock, because a client may leave a download unread."""
        connection, self.wfile = self.wfile, io.BytesIO()
        with _one_at_a_time:
            server.Router(self).handle(self.command)
        answer, self.wfile = self.wfile.getvalue(), connection
        connection.write(answer)

    do_GET = do_PUT = do_POST = do_DELETE = _serve


if __name__ == "__main__":
    objects.download, server._read_data = _download, _read_even_no_data
    # After each change it would write all its buckets out as JSON, which only a restart reads.
    Storage._write_config_to_file = lambda _: None
    storage = Storage(use_memory_fs=True)
    address = ("127.0.0.1", int(sys.argv[1]))
    ThreadingHTTPServer(address, lambda *arguments: _Handler(storage, *arguments)).serve_forever()
