"""Every kernel compiles with no GPU, and the disk cache can only cost time."""

import itertools

import numpy as np
import pytest
from support import BFLOAT16, EXACT, FLOATING

from sparsegpu.runtime import compiler
from sparsegpu.runtime.dtypes import FLOAT32, INT32, INT64
from sparsegpu.sparse import repair, stopwatch, survey, transposition
from sparsegpu.sparse.formats import communities, gather, row_order, tiles
from sparsegpu.sparse.formats.gather_settings import GatherShape
from sparsegpu.sparse.formats.product_types import product_types
from sparsegpu.sparse.formats.tiles import TileShape

ARCHITECTURES = [80, 90, 100]
HALF, COMPLEX = np.dtype("float16"), np.dtype("complex128")


def gathers(value, operand, out, index=INT32, lanes=8, listed=True, rows=1, carries=False):
    types = product_types(value, operand, out, index, index, index)
    vector = min(16 // operand.itemsize, 32 // types.sum.itemsize)
    shape = GatherShape(lanes, vector, 1 if lanes < 8 else 2, 4, listed, rows, carries, 2)
    return [gather.instance(kernel, types, shape) for kernel in ("gather", "finish")]


def copy(source, target, shape=(100, 70), axes=(1, 0), aligned=True):
    strides = np.empty([shape[axis] for axis in axes], source).transpose(np.argsort(axes)).strides
    return plan_copy(shape, strides, np.empty(shape, target).strides, source.itemsize).instance(source, target, aligned)


def instances():
    for dtype in FLOATING + EXACT:
        yield from gathers(dtype, dtype, dtype)
        yield copy(dtype, dtype)
    for dtype in FLOATING:
        yield repair.instance(dtype, dtype, INT32, INT32)
        yield tiles.instance(product_types(dtype, dtype, dtype), TileShape(128, 4, 9))
    for dtype, row_bytes in [(HALF, 2), (FLOAT32, 4), (FLOAT32, 32)]:
        yield tiles.instance(product_types(dtype, dtype, dtype), TileShape(row_bytes, 1, 9))
    yield from gathers(FLOAT32, FLOAT32, FLOAT32, rows=3)
    yield from gathers(HALF, HALF, HALF, carries=True)
    yield from (communities.INSTANCE, stopwatch.INSTANCE)
    for lanes, listed in zip([1, 2, 4, 16, 32], itertools.cycle([False, True])):
        yield from gathers(FLOAT32, FLOAT32, FLOAT32, lanes=lanes, listed=listed)
    yield from gathers(INT64, HALF, COMPLEX, index=INT64)
    yield from gathers(HALF, BFLOAT16, HALF)
    yield copy(INT64, BFLOAT16, (3, 4, 5, 6), (3, 2, 1, 0), aligned=False)
    yield copy(BFLOAT16, COMPLEX, (5000,), (0,))
    yield copy(COMPLEX, COMPLEX, (5000, 2))
    for index in (INT32, INT64):
        yield survey.instance(index, index)
        yield row_order.instance(index)
        yield transposition.instance("count_columns", index)
        yield transposition.instance("place_entries", index, index, index)
        yield transposition.instance("take", COMPLEX, index)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEGPU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("instance", list(instances()), ids=lambda instance: instance.expression)
def test_it_compiles(instance, architecture):
    binary = compiler.build(instance, architecture)
    assert binary.cubin.startswith(b"\x7fELF") and binary.symbol in binary.cubin


def test_a_second_build_comes_from_the_disk(monkeypatch):
    first = compiler.build(row_order.instance(INT32), 90)
    monkeypatch.delattr(compiler, "_compile")
    assert compiler.build(row_order.instance(INT32), 90) == first


def test_a_damaged_cache_is_not_trusted(cache):
    first = compiler.build(row_order.instance(INT32), 90)
    (entry,) = (path for path in cache.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-100])
    assert len(compiler.build(row_order.instance(INT32), 90).cubin) == len(first.cubin)


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    cache.write_text("a file in the folder's place")
    assert compiler.build(row_order.instance(INT32), 90).cubin.startswith(b"\x7fELF")
