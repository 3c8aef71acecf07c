"""What workers tell each other in each step, besides their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from unbroken.monitoring.events import Stop
from unbroken.parallel.buckets import HEADER_BYTES
from unbroken.parallel.group import WorkerGroup, pack_message, unpack_messages
from unbroken.recipes.losses import BatchMeans


class Votes(NamedTuple):
    """What one worker asks of all. Signals and clocks differ by worker, so none acts alone."""

    stop: Stop | None = None
    save: bool = False

    @staticmethod
    def merge(everyone: Sequence["Votes"]) -> "Votes":
        stop = next((votes.stop for votes in everyone if votes.stop), None)
        return Votes(stop, any(votes.save for votes in everyone))


class ControlMessage(NamedTuple):
    losses: list[BatchMeans]  # of each microbatch, in order
    unused: set[int]  # the indices of the parameters that got no gradient
    votes: Votes
    communicated: bool = False  # whether the recipe called a collective in these microbatches

    def encode(self) -> Tensor:
        """As a header for the gradients' all-reduce, so that it costs no collective of its own."""
        plain = (self.losses, self.unused, tuple(self.votes), self.communicated)
        return pack_message(plain, HEADER_BYTES)

    def merge(self, headers: Tensor, group: WorkerGroup) -> "ControlMessage":
        """Every worker's message as one, given the headers that the all-reduce returned."""
        if decoded := unpack_messages(headers):
            everyone = [ControlMessage(m[0], m[1], Votes(*m[2]), m[3]) for m in decoded]
        else:  # a message was too long, or a worker had no gradients to carry its header
            everyone = group.gather(self)
        return ControlMessage(
            [means for message in everyone for means in message.losses],
            set.intersection(*(message.unused for message in everyone)),
            Votes.merge([message.votes for message in everyone]),
            any(message.communicated for message in everyone),
        )
