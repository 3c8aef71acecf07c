"""Keyed randomness: the global generators are set from a key, never carried from step to step."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")

# torch's CPU generator is a Mersenne Twister whose `manual_seed` keeps 32 bits, so hashed seeds
# would repeat within some 100,000 microbatches. We write its whole state instead. Seen as 64-bit
# words, that state is the nominal seed, two words of bookkeeping, then the twister's 624.
_STATE = torch.Generator().manual_seed(0).get_state()
_WORDS = _STATE.numpy().view(np.uint64)
_TWISTER = _WORDS[3 : 3 + 624]


def key_bytes(key: tuple[int | str, ...], count: int) -> bytes:
    """`count` pseudo-random bytes that depend on every element of `key`, and on their order."""
    return hashlib.shake_128("/".join(map(str, key)).encode()).digest(count)


def seed_generators(*key: int | str, device: torch.device = CPU) -> None:
    """Make `random`, NumPy, torch and `device` draw the streams that belong to `key`."""
    material = key_bytes(key, 40 + 4 * 624)
    nominal_seed = int.from_bytes(material[:8], "little") >> 1
    # Python expands a seed as np.random.seed does, in less time than that takes to check its own.
    random.seed(int.from_bytes(material[24:40], "little"))
    np.random.set_state(("MT19937", random.getstate()[1], 624))  # type: ignore[arg-type]
    random.seed(int.from_bytes(material[8:24], "little"))
    _WORDS[0], _TWISTER[:] = nominal_seed, np.frombuffer(material, "<u4", offset=40)
    torch.default_generator.set_state(_STATE)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(nominal_seed)


def generator_states() -> dict[str, Any]:
    """The state of every global generator, in types that `weights_only` loading accepts."""
    name, words, *position = np.random.get_state()
    states = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(words).tolist(), *position),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def restore_generators(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])


@contextlib.contextmanager
def generators_preserved() -> Iterator[None]:
    states = generator_states()
    try:
        yield
    finally:
        restore_generators(states)
