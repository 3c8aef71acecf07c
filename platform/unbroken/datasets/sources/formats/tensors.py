"""Tensors in Parquet: nested lists of numbers, a level for each dimension. Any tool reads those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow
import torch
from numpy.typing import NDArray
from pyarrow import types
from torch import Tensor

BFLOAT16 = {b"torch_dtype": b"bfloat16"}  # which Parquet lacks. float32 holds it exactly.


def is_list(kind: pyarrow.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def tensor_column(name: str, tensors: Sequence[Tensor]) -> tuple[pyarrow.Field, pyarrow.Array]:
    """The tensors have one dtype and one number of dimensions. Their shapes may differ."""
    is_bfloat16 = tensors[0].dtype == torch.bfloat16
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    values = pyarrow.array((flat.float() if is_bfloat16 else flat).numpy())
    shapes = np.array([tensor.shape for tensor in tensors], np.int64)
    for level in reversed(range(tensors[0].ndim)):
        lengths = np.repeat(shapes[:, level], shapes[:, :level].prod(1))
        values = pyarrow.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), values)
    return pyarrow.field(name, values.type, metadata=BFLOAT16 if is_bfloat16 else None), values


def is_tensor_column(field: pyarrow.Field) -> bool:
    kind = outer = getattr(field.type, "storage_type", field.type)
    while is_list(kind):
        kind = kind.value_type
    is_numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return is_numeric and (kind is not outer or field.metadata == BFLOAT16)


def array_of(cell: pyarrow.Array) -> NDArray[Any] | None:
    """The one value in `cell`, or None if it has gaps or rows of unequal length."""
    if isinstance(cell.type, pyarrow.FixedShapeTensorType):
        return None if cell.null_count else cell.to_numpy_ndarray()[0]
    values: Any = getattr(cell, "storage", cell)
    shape = []
    while is_list(values.type):
        lengths = set(values.value_lengths().to_numpy(zero_copy_only=False).tolist())
        if values.null_count or len(lengths) > 1:
            return None
        shape.append(lengths.pop() if lengths else 0)
        values = values.flatten()
    return None if values.null_count else values.to_numpy(zero_copy_only=False).reshape(shape)


def tensor_of(field: pyarrow.Field, cell: pyarrow.Array) -> Tensor | None:
    if (array := array_of(cell)) is None:
        return None
    tensor = torch.tensor(array)
    return tensor.bfloat16() if field.metadata == BFLOAT16 else tensor
