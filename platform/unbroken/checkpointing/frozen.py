"""`save_frozen=once`: storing frozen weights in one file, and leaving them out of checkpoints.

The file holds the weights as the run began. One that differs from it later is stored in the
checkpoint like a trainable one, so what a checkpoint holds depends only on the state.
"""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from copy import copy
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.checkpointing.commit import Guard
from unbroken.checkpointing.manifest import FileRecord
from unbroken.checkpointing.parts import read_verified, record_of, write_part
from unbroken.checkpointing.reader import FROZEN, Checkpoint, frozen_path
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.checkpointing.weight_sets import weights_in
from unbroken.determinism.digests import is_plain
from unbroken.errors import DamageError
from unbroken.storage.folder import Folder

_SAMPLED_PER_AXIS = 16


def frozen_parameters(model: nn.Module) -> dict[str, Tensor]:
    """By name in the plain state dict. Sparse and quantized tensors are not among them."""
    return {
        name: value
        for name, value in plain_state_dict(model, keep_vars=True).items()
        if isinstance(value, nn.Parameter) and not value.requires_grad and _is_dense(value)
    }


def without_weights(parts: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    slim = dict(parts)
    for part in filter(weights_in, parts if names else ()):
        slim[part] = copy(parts[part])  # keeps the `_metadata`
        for name in names:
            slim[part].pop(name, None)  # another worker may be the one to write it
    return slim


class FrozenWeights:
    """A record of which of the `names` still equal the run's file of frozen weights."""

    def __init__(
        self, model: nn.Module, names: Collection[str], folder: Folder, guard: Guard, recheck: bool
    ) -> None:
        """With `recheck`, every save hashes the weights, even if they show no sign of a change."""
        self._model, self._names, self._recheck = model, set(names), recheck
        self._folder, self._guard = folder, guard
        self.record: FileRecord | None = None
        self._unwritten: dict[str, Tensor | None] | None = None
        self._stored: dict[str, str] = {}  # the digests of the file's tensors
        # Each tensor is held, so that its address cannot pass to another with the same stamp.
        self._seen: dict[str, tuple[Tensor, tuple[Any, ...], str]] = {}

    def remove_unfinished(self) -> None:
        if (entry := self._folder.list().get(FROZEN)) and entry.is_folder:
            with self._guard():
                self._folder.clear_unfinished(FROZEN)

    def begin(self, resumed: Checkpoint | None) -> None:
        """Go on with the file of the checkpoint, or else make one of the weights as they are."""
        if not self._names:
            return
        state = plain_state_dict(self._model)
        if resumed and resumed.frozen is not None:
            self.record, weights = resumed.manifest.frozen, resumed.frozen
        else:
            self.record = None
            self._unwritten = weights = _host_copy(state, self._names)
        self._stored = {
            name: _digest(weight)
            for name, weight in weights.items()
            if weight is not None and name in self._names
        }
        if not self._recheck:  # hash them now, as the first save may be in a hurry
            self._unchanged(state)

    def unchanged(self) -> list[str]:
        """The weights that still are as the file has them."""
        return self._unchanged(plain_state_dict(self._model)) if self._stored else []

    def left_out_of(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        """The parts, without the weights that the file has."""
        return without_weights(parts, self.unchanged())

    def store(self) -> FileRecord | None:
        """Return once the file, if there is one, is durable. It may run on the saver's thread."""
        if self._unwritten is not None:
            # Named by its checksum, so no writer can put other bytes in a file that is in use.
            record = record_of(self._unwritten)
            with self._guard():
                path = frozen_path(record)
            try:
                read_verified(self._folder, path, record)
            except DamageError:
                write_part(self._folder, path, self._unwritten)
            self.record, self._unwritten = record, None
        return self.record

    def adopt(self, record: FileRecord | None) -> None:
        """Learn that another worker has stored the file, and free the copy that awaited that."""
        if record:
            self.record, self._unwritten = record, None

    def _unchanged(self, state: Mapping[str, Any]) -> list[str]:
        return [
            name
            for name, stored in self._stored.items()
            if _is_dense(weight := state.get(name)) and self._digest_of(name, weight) == stored
        ]

    def _digest_of(self, name: str, weight: Any) -> str:
        stamp = _stamp(weight)
        if self._recheck or name not in self._seen or self._seen[name][1] != stamp:
            self._seen[name] = weight, stamp, _digest(weight)
        return self._seen[name][2]


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and is_plain(value)


def _host_copy(state: Mapping[str, Any], names: Collection[str]) -> dict[str, Tensor | None]:
    """The other keys hold None, so that `frozen | part` has the model's order. Ties are kept."""
    copies: dict[tuple[Any, ...], Tensor] = {}
    weights: dict[str, Tensor | None] = OrderedDict.fromkeys(state)
    for name in filter(names.__contains__, state):
        if (place := _place(state[name])) not in copies:
            copies[place] = state[name].to("cpu", copy=True)
        weights[name] = copies[place]
    return weights


def _place(weight: Tensor) -> tuple[Any, ...]:
    return weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def _stamp(weight: Tensor) -> tuple[Any, ...]:
    """Cheap signs of a change. torch counts in-place operations, but not those on `.data`."""
    grid = tuple(slice(None, None, size // _SAMPLED_PER_AXIS + 1) for size in weight.shape)
    return _place(weight), torch_private.version_of(weight), _digest(weight[grid])


def _digest(weight: Tensor) -> str:
    flat = weight.cpu().resolve_conj().contiguous().as_strided([weight.numel()], [1])
    content = xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy().data)
    return f"{weight.dtype} {weight.shape} {content}"
