"""Which worker keeps what. `Layout` is `sharding=none`, and the other modes are its subclasses."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from unbroken.checkpointing.rows import Rows
from unbroken.parallel.gradients import joint_norm

if TYPE_CHECKING:
    from unbroken.parallel.sharding.row_sums import RowSums


Watch = Callable[[Tensor, Tensor], None]  # is shown a weight, and a microbatch's gradient of it


class Layout:
    """A split weight's EMAs, master copy and optimizer state exist only for this worker's rows."""

    splits_weights = False  # whether the model itself holds only those rows

    def __init__(self) -> None:
        self.rows: dict[Tensor, range] = {}  # this worker's, of each weight that is split
        self.shapes: dict[Tensor, tuple[int, ...]] = {}  # their whole shapes

    def describe(self) -> str | None:
        """What it has guessed, if anything."""
        return None

    def own(self, weight: Tensor, like: Tensor | None = None) -> Tensor:
        """This worker's rows of the weight, or of a tensor `like` it, which may be cut already."""
        like, rows = weight if like is None else like, self.rows.get(weight)
        return like if rows is None or len(like) == len(rows) else like[rows.start : rows.stop]

    def as_rows(self, weight: Tensor, like: Tensor) -> Rows:
        return Rows(self.own(weight, like), self.rows[weight].start, self.shapes[weight][0])

    def row_sums(self, weights: Sequence[nn.Parameter]) -> "RowSums | None":
        """What adds up these weights' gradients, if they are split."""
        return None

    def norm(self, gradients: Sequence[Tensor]) -> Callable[[], float]:
        """Start on the L2 norm of all gradients, of which this worker has these."""
        return joint_norm(gradients)

    def cut_state(self, optimizer: Optimizer) -> None:
        """Keep only this worker's share of any state that the optimizer was built with."""

    def updating(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """Wrap the optimizer's step."""
        return contextlib.nullcontext()

    def stepping(self, optimizer: Optimizer, step: Callable[[], Any]) -> Callable[[], Any]:
        """`step`, as it must be run for its bits not to depend on the layout."""
        return step

    def whole(
        self, model: nn.Module, copies: Mapping[Tensor, Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        """Let a copy of the model compute. All workers enter alike, and may then differ.

        `copies` gives the copy's parameter for each split weight. They hold this worker's rows.
        """
        return contextlib.nullcontext()

    def beside(
        self, model: nn.Module, copies: Mapping[Tensor, Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        """Let one more copy, a frozen one, compute in a phase's passes or within `whole`.

        Its parameters hold this worker's rows if the layout `splits_weights`, and else are whole.
        """
        return contextlib.nullcontext()

    def editable(self) -> contextlib.AbstractContextManager[None]:
        """Let a recipe read and change the model's weights as if they were whole."""
        return contextlib.nullcontext()
