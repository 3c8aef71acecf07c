"""The program that keeps one tracker up to date while runs train.

It is a process of its own, since the trackers' clients draw from `random`, hold the GIL, and may
hang. It reads orders from stdin and writes news to stdout, each a line of JSON.
"""

import json
import os
import queue
import signal
import sys
import threading
import time
from typing import TextIO

from unbroken.credentials import redacted
from unbroken.storage import open_folder
from unbroken.tracking.mirror import Mirror
from unbroken.wording import printable, shortened

_DISK_SECONDS, _BUCKET_SECONDS = 2.0, 20.0  # between two looks at a live run
_MAX_RETRY_SECONDS = 60.0

Order = tuple[str, bool] | None  # a run's location and whether it trains, or None at the end


def cause_of(error: Exception) -> str:
    """A client's message may quote a URI with a password."""
    return printable(shortened(redacted(f"{type(error).__name__}: {error}"), 300))


class Sender:
    def __init__(self, tracker: str, news: TextIO) -> None:
        self._tracker, self._news = tracker, news
        self._is_live: dict[str, bool] = {}  # by location, for the runs with something to send
        self._mirrors: dict[str, Mirror] = {}
        self._failures = 0  # rounds in a row
        self._has_linked = False

    def serve(self, orders: "queue.SimpleQueue[Order]") -> bool:
        """Returns whether the tracker has everything."""
        is_ending, due = False, 0.0
        while True:
            try:
                order = orders.get(timeout=0 if is_ending else max(due - time.monotonic(), 0))
            except queue.Empty:
                pause = self._send()
                if is_ending and (pause or not self._is_live):
                    return not self._is_live
                due = time.monotonic() + pause
                continue
            if order is None:
                is_ending, self._is_live = True, dict.fromkeys(self._is_live, False)
            else:
                self._is_live[order[0]] = order[1]

    def _send(self) -> float:
        """Serve all live runs, and one that has ended. Returns the seconds until the next round."""
        live = [location for location, is_live in self._is_live.items() if is_live]
        ended = [location for location, is_live in self._is_live.items() if not is_live]
        errors = [error for location in (*live, *ended[:1]) if (error := self._update(location))]
        if errors and not self._failures:
            text = f"cannot be updated ({cause_of(errors[0])}). Training goes on regardless."
            self._tell("warning", f"{self._tracker} {text}")
        elif self._failures and not errors:
            self._tell("info", f"{self._tracker} can be updated again.")
        self._failures = self._failures + 1 if errors else 0
        if errors:
            return min(2.0 ** min(self._failures, 10), _MAX_RETRY_SECONDS)
        if len(ended) > 1:
            return 0.0
        return _BUCKET_SECONDS if any("://" in location for location in live) else _DISK_SECONDS

    def _update(self, location: str) -> Exception | None:
        try:
            if location not in self._mirrors:
                self._mirrors[location] = Mirror(open_folder(location), self._tracker, self._tell)
            (mirror := self._mirrors[location]).update()
            if mirror.copy and not self._has_linked:
                self._tell("info", f"{self._tracker}: {mirror.copy.link}")
                self._has_linked = True
            if not self._is_live[location]:
                mirror.close()
                del self._mirrors[location], self._is_live[location]
                self._tell()
        except Exception as error:  # noqa: BLE001 (a client may raise anything)
            if failed := self._mirrors.pop(location, None):
                failed.abandon()
            self._is_live[location] = self._is_live.pop(location)  # so that others come first
            return error
        return None

    def _tell(self, kind: str = "progress", text: str = "") -> None:
        print(json.dumps([kind, text]), file=self._news, flush=True)


def _read_orders(orders: "queue.SimpleQueue[Order]", given: TextIO) -> None:
    for line in given:
        orders.put(json.loads(line))
    os._exit(1)  # the command is gone, and the next one may already have a sender of its own


def main(tracker: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # SLURM signals every process
        signal.signal(number, signal.SIG_IGN)
    given, news = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for descriptor in (0, 1):  # the client must not ask for a key there, or print into the news
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
    threading.Thread(target=_read_orders, args=[orders, given], daemon=True).start()
    os._exit(0 if Sender(tracker, news).serve(orders) else 1)


if __name__ == "__main__":
    main(sys.argv[1])
