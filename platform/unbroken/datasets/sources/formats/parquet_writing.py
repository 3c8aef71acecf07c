"""Turning what a function gave for each batch into one Parquet shard."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from torch import Tensor

from unbroken.datasets.sources.formats.tensors import tensor_column
from unbroken.errors import InputError
from unbroken.wording import listed

Row = dict[str, Any]


def rows_of(results: Any, count: int) -> list[Row]:
    """The results for a batch of `count` examples, by example and on the CPU."""
    if not (isinstance(results, Mapping) and results and all(type(k) is str for k in results)):
        raise InputError(
            f'The function must return a dict of columns, such as {{"latent": latents}}, and it '
            f"returned {results!r:.60}."
        )
    columns = []
    for name, values in results.items():
        values = _on_cpu(values)
        is_many = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        if not is_many or len(values) != count:
            found = f"{len(values):,} values" if is_many else f"one {type(values).__name__}"
            raise InputError(
                f"The function returned {found} as {name!r}, for a batch of {count:,}. "
                "Return a tensor or a list with an entry for each example."
            )
        columns.append(list(values if isinstance(values, Tensor) else map(_on_cpu, values)))
    return [dict(zip(results, values, strict=True)) for values in zip(*columns, strict=True)]


def _on_cpu(value: Any) -> Any:
    """A copy, since a function may use its output's memory again."""
    if isinstance(value, np.ndarray):
        return torch.tensor(value.copy()) if value.dtype.kind in "biuf" else value.tolist()
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def table_of(rows: Sequence[Row]) -> pyarrow.Table:
    if len(names := {tuple(row) for row in rows}) > 1:
        kinds = listed(sorted(map(list, names)))
        raise InputError(f"The function must return the same columns each time, not {kinds}.")
    columns = [_column(name, [row[name] for row in rows]) for name in next(iter(names), ())]
    schema = pyarrow.schema(field for field, _ in columns)
    return pyarrow.Table.from_arrays([values for _, values in columns], schema=schema)


def _column(name: str, values: list[Any]) -> tuple[pyarrow.Field, pyarrow.Array]:
    kinds = {(v.dtype, v.ndim) if isinstance(v, Tensor) else None for v in values}
    try:
        if len(kinds) > 1:
            raise ValueError("its values differ in their dtype or number of dimensions")
        if kinds != {None}:
            return tensor_column(name, values)
        array = pyarrow.array(values)
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The column {name!r} cannot be stored in Parquet: {error}.") from None
    return pyarrow.field(name, array.type), array


def encoded(table: pyarrow.Table, row_group_size: int) -> bytes:
    pyarrow.parquet.write_table(
        table,
        file := io.BytesIO(),
        row_group_size,
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,  # they would swell the footer, which is fetched with each block
        write_page_checksum=True,
    )
    return file.getvalue()
