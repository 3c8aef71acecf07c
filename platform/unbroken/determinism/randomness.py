"""Keyed randomness. The global generators are seeded from a key such as (seed, purpose, step).

No generator's state is carried from step to step, so a resume on any worker draws the same numbers.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from unbroken.errors import InputError, UnbrokenError

T = TypeVar("T")

CPU = torch.device("cpu")
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_SCALARS = (str, int, float, type(None))
_SEARCHED_ITEMS, _SEARCHED_DEPTH = 1000, 16

# torch and NumPy use Mersenne Twisters. torch's `manual_seed` keeps only 32 bits, so hashed seeds
# would repeat within some 100,000 microbatches. We therefore set all 624 words of each state. We
# write them through memory views, since each library call costs tens of microseconds in a step.
_WORDS = 624


def _torch_state(seed: int) -> tuple[torch.Tensor, memoryview, np.ndarray]:
    """A generator's state, and views of the seed that it reports and of its twister's words."""
    state = torch.Generator().manual_seed(seed).get_state()
    memory = state.numpy().data
    # In 64-bit units, it holds the seed, two counters, and then a unit for each word.
    return state, memory[:8].cast("Q"), np.frombuffer(memory, np.uint64, _WORDS, 24)


def _numpy_state(twister: np.random.MT19937) -> memoryview:
    """A view of the twister's words, followed by the position of its next draw."""
    memory = (ctypes.c_uint32 * (_WORDS + 1)).from_address(twister.ctypes.state_address)
    return memoryview(memory).cast("B").cast("I")


def _check_state_layouts() -> None:
    """Neither library promises its layout, so read a known state back before writing any."""
    seed, twister = 5489, np.random.MT19937()
    np.random.RandomState(twister).seed(seed)  # both libraries expand a 32-bit seed alike
    words = twister.state["state"]["key"].tolist()
    _, torch_seed, torch_words = _torch_state(seed)
    is_known = {
        f"NumPy {np.__version__}": _numpy_state(twister).tolist() == [*words, _WORDS],
        f"torch {torch.__version__}": (torch_seed[0], torch_words.tolist()) == (seed, words),
    }
    for library in (library for library in is_known if not is_known[library]):
        raise UnbrokenError(
            f"{library} lays out its random generator's state in a way that this release of "
            "unbroken does not know, so it cannot be seeded. Upgrade unbroken, or install an older "
            "version of that library."
        )


_check_state_layouts()
_TORCH_STATE, _TORCH_SEED, _TORCH_WORDS = _torch_state(0)
_NUMPY_TWISTER = np.random.MT19937()
_NUMPY_WORDS = _numpy_state(_NUMPY_TWISTER)


def key_bytes(key: tuple[int | str, ...], count: int) -> bytes:
    """`count` pseudo-random bytes that depend on every element of `key`, and on their order."""
    return hashlib.shake_128("/".join(map(str, key)).encode()).digest(count)


def _cuda_generators() -> tuple[torch.Generator, ...]:
    """One for each GPU, once this process uses CUDA. A forked loader worker never does."""
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


def seed_generators(*key: int | str) -> None:
    """Make `random`, NumPy and torch, on every device, draw the streams that belong to `key`."""
    material = memoryview(key_bytes(key, 40 + 8 * _WORDS))
    words = material[40:].cast("I")
    nominal_seed = int.from_bytes(material[:8], "little") >> 1
    random.seed(int.from_bytes(material[8:40], "little"))
    _TORCH_SEED[0], _TORCH_WORDS[:] = nominal_seed, words[:_WORDS]
    torch.default_generator.set_state(_TORCH_STATE)
    _NUMPY_WORDS[:_WORDS], _NUMPY_WORDS[_WORDS] = words[_WORDS:], _WORDS
    set_bit_generator(_NUMPY_TWISTER)  # which also drops a cached normal
    for generator in _cuda_generators():
        generator.manual_seed(nominal_seed)


def reseed(holder: T) -> T:
    """Seed a private random generator, or all that an object holds, from the keyed streams.

    Call it before each use, as in `reseed(self.augment)(image=image)`. Returns its argument.
    """
    if not (generators := list(_generators_in(holder, set()))):
        raise InputError(f"reseed() found no random generator in a {type(holder).__name__}.")
    _seed_each(generators, (random.getrandbits(128),))
    return holder


def private_generators(holder: Any) -> list[Any]:
    """Those that a data set holds, also in the functions that it holds."""
    found = _generators_in(holder, set(), is_search=True)
    return [each for each in found if not is_global(each)]


def is_global(generator: Any) -> bool:
    """Whether `seed_generators` seeds it. A method such as `random.choice` leads to one."""
    methods: list[Any] = [random.seed, np.random.rand]
    known = [*(method.__self__ for method in methods), torch.default_generator, *_cuda_generators()]
    return any(generator is each for each in known)


@contextlib.contextmanager
def keyed(generators: Sequence[Any], key: tuple[int | str, ...] | None) -> Iterator[None]:
    """Meanwhile they draw the streams of `key`, if there is one. Then they are as they were."""
    keepers = [*map(state_keeper, generators)]
    try:
        if key:
            _seed_each(generators, key)
        yield
    finally:
        for keeper in keepers:
            keeper()


def state_keeper(generator: Any) -> Callable[[], None]:
    """A function that gives a private generator the state that it has now."""
    match generator:
        case random.SystemRandom():
            return lambda: None
        case random.Random():
            return functools.partial(generator.setstate, generator.getstate())
        case np.random.Generator():
            bits = generator.bit_generator
            return functools.partial(setattr, bits, "state", bits.state)
        case np.random.RandomState():
            return functools.partial(generator.set_state, generator.get_state(legacy=False))
    return functools.partial(generator.set_state, generator.get_state())


def _seed_each(generators: Sequence[Any], key: tuple[int | str, ...]) -> None:
    for index, generator in enumerate(generators):
        seed = int.from_bytes(key_bytes((*key, index), 16), "little")
        match generator:
            case random.Random():
                generator.seed(seed)
            case torch.Generator():
                generator.manual_seed(seed >> 65)
            case np.random.Generator():
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            case np.random.RandomState():
                fresh = np.random.RandomState(type(generator._bit_generator)(seed))
                generator.set_state(fresh.get_state(legacy=False))


def _generators_in(
    value: Any, seen: set[int], is_search: bool = False, depth: int = 0
) -> Iterator[Any]:
    """Through attributes, lists, tuples and dicts, in an order that every process shares.

    A search, which nobody has asked for, also enters functions, and leaves out lists of examples.
    """
    if id(value) in seen or isinstance(value, type | types.ModuleType | logging.Logger):
        return
    seen.add(id(value))
    if isinstance(value, GENERATORS):
        yield value
        return
    held = list(getattr(value, "__dict__", {}).values())
    is_container = isinstance(value, dict | list | tuple)
    if is_container and not (is_search and len(value) > _SEARCHED_ITEMS):
        held += value.values() if isinstance(value, dict) else value
    if is_search:
        held = held + _bound_in(value) if depth < _SEARCHED_DEPTH else []
    for item in held:
        if not isinstance(item, _SCALARS):
            yield from _generators_in(item, seen, is_search, depth + 1)


def _bound_in(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, types.MethodType):
        return [function.__self__]
    bound = []
    for cell in (function.__closure__ or ()) if isinstance(function, types.FunctionType) else ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            bound.append(cell.cell_contents)
    return bound


def state_of_generator(device: torch.device) -> bytes:
    """Of torch's global one for the device."""
    on_gpus = _cuda_generators() if device.type == "cuda" else ()
    return b"".join(g.get_state().numpy().tobytes() for g in on_gpus or [torch.default_generator])


def generator_states() -> dict[str, Any]:
    """The state of every global generator, in types that `weights_only` loading accepts."""
    states = {
        "python": random.getstate(),
        "numpy": _with_lists(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
    }
    if on_gpus := [generator.get_state() for generator in _cuda_generators()]:
        states["cuda"], states["cuda_devices"] = on_gpus[torch.cuda.current_device()], on_gpus
    return states


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def restore_generators(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.init()
        generators = _cuda_generators()
        for generator, state in zip(generators, states.get("cuda_devices", ()), strict=False):
            generator.set_state(state)
        # Last, because after a restart a rank may have a GPU of another number.
        generators[torch.cuda.current_device()].set_state(states["cuda"])


@contextlib.contextmanager
def generators_preserved() -> Iterator[None]:
    states, numpys_kind = generator_states(), get_bit_generator()
    try:
        yield
    finally:
        set_bit_generator(numpys_kind)
        restore_generators(states)
