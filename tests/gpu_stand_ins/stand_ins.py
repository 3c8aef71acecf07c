"""What CUDA does and a CPU does not: capturing graphs, and making the host wait."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from unbroken.parallel.group import WorkerGroup
from unbroken.worker import training_function

aten = torch.ops.aten
READS = (aten._local_scalar_dense, aten.nonzero, aten.equal)


class GpuGroup(WorkerGroup):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.has_gpus = True


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    """As a CUDA graph: a replay runs the captured kernels on the same memory, and no Python.

    A capture leaves the generator and all earlier tensors as they were, and its results are NaN.
    """

    replays = 0

    def __init__(self):
        super().__init__()
        self._kernels, self._undo, self._made = [], [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket in READS:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        for tensor in _tensors((args, kwargs)):  # BatchNorm writes without declaring it
            if tensor.untyped_storage().data_ptr() not in self._made:
                memory = tensor.untyped_storage()
                self._undo.append((memory, memory.clone()))
        known = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        result = operator(*args, **kwargs)
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
            self._kernels.append((operator, *call))
            for tensor in _tensors(call[2]):
                if (address := tensor.untyped_storage().data_ptr()) not in known:
                    self._made[address] = tensor
        return result

    @contextlib.contextmanager
    def capturing(self, pool, stream, capture_error_mode):
        with torch.random.fork_rng(devices=[]), self:
            yield
        for memory, values in reversed(self._undo):
            memory.copy_(values)
        for tensor in self._made.values():
            tensor.untyped_storage().fill_(255)

    def replay(self):
        Graph.replays += 1
        for operator, args, kwargs, result in self._kernels:
            made = _tensors(operator(*args, **kwargs))
            for target, source in zip(_tensors(result), made, strict=True):
                if target.data_ptr() != source.data_ptr():
                    target.copy_(source)

    def pool(self):
        return None


class ReadsRefused(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in READS:
            raise RuntimeError("called a synchronizing CUDA operation")
        return operator(*args, **kwargs or {})

    def switch(self, mode):
        self.__enter__() if mode == "error" else self.__exit__(None, None, None)


def use_graphs(patch=setattr):
    patch(training_function, "WorkerGroup", GpuGroup)
    patch(torch.cuda, "CUDAGraph", Graph)
    patch(torch.cuda, "graph", Graph.capturing)
    patch(torch.cuda, "get_sync_debug_mode", lambda: 0)
    patch(torch.cuda, "set_sync_debug_mode", ReadsRefused().switch)
    patch(Graph, "replays", 0)


class Waits(TorchDispatchMode):
    """Counts how often the host would wait, if the given tensors were on a GPU.

    So is every result that has one of them among its inputs. Reads that follow each other count
    once, since only the first has kernels to wait for.
    """

    def __init__(self, on_gpu):
        super().__init__()
        self.count, self._is_busy = 0, False
        self._mark(on_gpu)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, given = operator(*args, **kwargs or {}), _tensors((args, kwargs))
        if operator.overloadpacket in READS:
            self.read(given[0])
        elif any(map(self._is_on_gpu, given)) and not operator.is_view:
            is_writing = operator._schema.is_mutable or operator.namespace == "c10d"
            self._mark(_tensors(result) + (_tensors(args[0]) if is_writing else []))
            self._is_busy = True
        return result

    def read(self, tensor):
        if self._is_on_gpu(tensor):
            self.count += self._is_busy
            self._is_busy = False

    def reads(self):
        """Another mode to enter, for the reads that are no operator on a CPU."""
        waits = self

        class Reads(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                name = getattr(function, "__name__", "")
                if name in ("tolist", "numpy", "cpu") or (name == "to" and "cpu" in args[1:]):
                    waits.read(args[0])
                return function(*args, **kwargs or {})

        return Reads()

    def _mark(self, tensors):
        for tensor in filter(self._has_memory, tensors):
            tensor.untyped_storage().is_on_gpu = True

    def _is_on_gpu(self, tensor):
        return self._has_memory(tensor) and hasattr(tensor.untyped_storage(), "is_on_gpu")

    @staticmethod
    def _has_memory(tensor):
        return type(tensor) in (torch.Tensor, torch.nn.Parameter)
