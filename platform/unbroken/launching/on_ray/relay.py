"""A mailbox between the driver and the workers.

Ray Train's own `report` is a barrier, and it has no way to ask workers to stop. This actor carries
events one way and a stop the other, off the hot path. It dies with the driver.
"""

from dataclasses import dataclass

from unbroken.events import Event, Outcome, Stop


@dataclass(frozen=True)
class Failure:
    """An error that a restart would only repeat."""

    text: str
    is_bad_input: bool


@dataclass(frozen=True)
class Restarting:
    cause: str


Message = Event | Outcome | Failure | Restarting


class Relay:
    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._stop: Stop | None = None

    def post(self, messages: list[Message]) -> Stop | None:
        """For workers: leave messages, and learn of a stop."""
        self._messages += messages
        return self._stop

    def collect(self, stop: Stop | None) -> list[Message]:
        """For the driver: take the messages, and leave a stop."""
        self._stop = stop
        messages, self._messages = self._messages, []
        return messages
