"""`sparsegpu multiply`."""

import types
import warnings
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from sparsegpu import load, save
from sparsegpu.cli.output import check_output
from sparsegpu.files.errors import reading
from sparsegpu.files.opening import suffixes
from sparsegpu.files.saving import WRITERS, write_whole
from sparsegpu.matrix.methods.products import check_extents
from sparsegpu.product.product import product_of


def multiply(left: str, right: str, output: str, keys: Sequence[str]) -> str:
    """Write the product of two files, and return a line that describes it. `keys` go to the sparse ones, in order."""
    sparse = [name for name in (left, right) if not name.lower().endswith(".npy")]
    is_for_sparse = suffixes(output) in WRITERS
    if not sparse or (len(sparse) == 2 and not is_for_sparse):
        raise ValueError(
            f"exactly one of {left} and {right} must be a dense .npy file, "
            "or else both be sparse and the output end in .npz, .mtx or .mtx.gz"
        )
    if len(keys) > len(sparse):
        raise ValueError(f"--key is given {len(keys)} times, but at most once for each sparse file")
    check_output(output, left, right)
    dense = None if len(sparse) == 2 else _load_dense(right if sparse == [left] else left)
    matrix, *others = (load(name, key=key or None) for name, key in zip(sparse, [*keys, "", ""], strict=False))
    if others:
        check_extents(matrix._oriented, others[0]._oriented, left, right)
        save(output, result := matrix @ others[0])
    else:
        on_left = sparse != [left]
        result = product_of(matrix._oriented, dense, on_left, sparse[0], left if on_left else right).compute()
        write_whole(output, lambda file: _save(file, result))
        if is_for_sparse:
            warnings.warn(f"the product is dense, so {output} is a .npy file despite its name", stacklevel=1)
    return f"{output}: shape {result.shape}, {result.dtype}, computed on {matrix.device}"


def _save(file: BinaryIO, array: Any) -> None:
    """Given a real file, NumPy writes through a buffer of its own, and does not notice if the last write fails."""
    stream: Any = types.SimpleNamespace(write=file.write)
    np.save(stream, array)


def _load_dense(name: str) -> Any:
    with reading(name), open(name, "rb") as file:  # a damaged header can fail anywhere in Python's parser
        return np.lib.format.read_array(file, allow_pickle=False)
