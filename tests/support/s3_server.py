"""moto's S3 on loopback, without the overheads that took half the time of the tests that use it."""

import functools
import logging
import sys

import botocore.utils
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple

if __name__ == "__main__":
    logging.disable(logging.INFO)
    # Each listing parses the time of each object again.
    botocore.utils.parse_timestamp = functools.lru_cache(10_000)(botocore.utils.parse_timestamp)
    # `moto.server` would search all of AWS's services for the one that each request is for.
    run_simple("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True)
