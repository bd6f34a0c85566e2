"""Every kernel compiles with no GPU, and the disk cache can only cost time."""

import concurrent.futures
import ctypes
import importlib.metadata
import itertools
import multiprocessing
import os
import re
from textwrap import dedent

import numpy as np
import pytest
import torch
from every_kernel import kernel_names
from support import BFLOAT16, EXACT, FLOATING, run_script
from tensors import E4M3, E5M2, layout

from sparsegpu.algebra import filtering, mapping, stacking
from sparsegpu.algebra.reducing import bands, columns
from sparsegpu.algebra.reducing import rows as row_folds
from sparsegpu.algebra.spgemm import to_dense, to_sparse
from sparsegpu.cusparse import csr2dense
from sparsegpu.dense.contraction.pairing import pair
from sparsegpu.dense.contraction.skinny import plan_skinny
from sparsegpu.dense.elementwise.copy import plan_move
from sparsegpu.dense.elementwise.elementwise import plan_elementwise
from sparsegpu.dense.integers.integers import OPERATE
from sparsegpu.dense.reduction.reduction import plan_reduction
from sparsegpu.dense.tiles.operators import Arithmetic, Binary, Comparison, Function, Unary
from sparsegpu.dense.tiles.space import merged_axes
from sparsegpu.dense.tiles.terms import Form
from sparsegpu.graph.kernels import adjacency
from sparsegpu.graph.kernels.aggregation import aggregation
from sparsegpu.graph.kernels.attention import Problem, attention
from sparsegpu.linalg.spectra import blocks
from sparsegpu.linalg.systems.iteration import MEASURE_STEP, TAKE_STEP
from sparsegpu.linalg.systems.slices import LAY_SLICES
from sparsegpu.matrix.methods import selection
from sparsegpu.product.kernels import padding, sampled
from sparsegpu.product.kernels.direct import column_major, merge_path
from sparsegpu.product.kernels.direct.unplanned import plan_rows
from sparsegpu.product.kernels.gather import gather
from sparsegpu.product.kernels.gather.reductions import REPAIR, SUM, UPDATE, Reduction
from sparsegpu.product.kernels.gather.settings import GatherShape
from sparsegpu.product.kernels.nvidia import filling
from sparsegpu.product.kernels.product_types import product_types
from sparsegpu.product.kernels.resident.resident import RESIDENT
from sparsegpu.product.kernels.structured import structured
from sparsegpu.product.kernels.windows import windows
from sparsegpu.product.tuning import timer
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.dtypes import FLOAT32, INT32, INT64
from sparsegpu.runtime.jit import compiler, disk_cache
from sparsegpu.runtime.jit.kernels import template
from sparsegpu.structure import accumulation, entries, validation
from sparsegpu.structure.ordering import communities, row_order
from sparsegpu.structure.transposition import column_sort, transposition

ARCHITECTURES = [75, 90, 120]  # the oldest, the one that is measured, and a newer one
HALF, COMPLEX = np.dtype("float16"), np.dtype("complex128")


def gathers(
    value, operand, out, index=INT32, lanes=8, listed=True, rows=1, carries=False, reduction=SUM, strided=False
):
    types = product_types(value, operand, out, index, index, index)
    vector = 1 if strided else min(16 // operand.itemsize, 32 // reduction.total_bytes(types))
    shape = GatherShape(lanes, vector, 1 if lanes < 8 else 2, 4, listed, rows, carries, strided, 2)
    return gather.instances(types, reduction, shape)


def move(dtype, shape=(512, 256), alignment=0):
    return plan_move(shape, layout(shape, dtype), layout(shape, dtype, "F", alignment)).instance


def cast(source, target, compute, unary=Unary.IDENTITY, shape=(512, 256)):
    forms = Form(layout(shape, source, "F"), unary, True), Form(layout(shape, target), Unary.IDENTITY, False)
    return plan_elementwise(shape, layout(shape, target), forms, (Binary.ADD,), compute).instance


def dense_instances():
    for dtype in map(np.dtype, ("u1", "f2", "f4", "f8")):
        yield from (move(dtype), move(dtype, (5003, 5101)), move(dtype, (50_004, 3)))
    yield from (move(COMPLEX, (50_000, 2), alignment=1), move(FLOAT32, (1 << 16, 1 << 16)), move(HALF, (2,) * 24))
    yield from (cast(E4M3, BFLOAT16, FLOAT32), cast(INT64, E5M2, FLOAT32))
    for dtype, comparison in (EXACT[0], Comparison.LESS), (INT64, Comparison.NOT_EQUAL), (COMPLEX, Comparison.GREATER):
        forms = (Form(layout((9,), dtype), Unary.IDENTITY, False),) * 2
        yield plan_elementwise((9,), layout((9,), EXACT[0]), forms, (comparison,), dtype).instance
    for unary in Unary.SIGMOID, Unary.TAN, Unary.ATANH:
        yield from (cast(HALF, HALF, FLOAT32, unary), cast(COMPLEX, COMPLEX, COMPLEX, unary))
    for dtype in EXACT[0], INT64, HALF, COMPLEX:
        shape, compute, epilogue = (40_000, 4, 64), dtypes.sum_type(dtype), (True, True, Unary.IDENTITY)
        layouts = layout(shape[:2], dtype), layout((40_000, 0, 64), dtype), layout((0, 4, 64), dtype, "F")
        yield plan_skinny(pair(merged_axes(shape, layouts)), layouts, compute, epilogue).instance
        forms = tuple(Form(layout(shape, dtype, order), Unary.IDENTITY, False) for order in "CF")
        yield plan_reduction(shape, layouts[0], forms, Binary.ADD, compute, epilogue, False, 1000).instance


def rows(dtype, index, shape=(9, 64)):
    types = product_types(dtype, dtype, dtypes.widened(dtype), index, index)
    return plan_rows(types, 2, shape, layout(shape, dtype), layout(shape, types.out)).instance


def tile(dtype, row_bytes, lanes):
    return RESIDENT(template("TileShape", product_types(dtype, dtype, dtype), row_bytes, lanes))


def workload_instances():
    for dtype, index in (EXACT[0], INT32), (EXACT[1], INT64), (HALF, INT32), (FLOAT32, INT32), (COMPLEX, INT64):
        types, sums = (index, index, dtype), dtypes.sum_type(dtype)
        yield sampled.SAMPLE(
            *types, sums, dtype, dtype == FLOAT32, *sampled.choose_shape(64, 16 // dtype.itemsize, True)
        )
        yield sampled.SAMPLE(*types, sums, dtype, False, *sampled.choose_shape(9999, 1, False, True, dtype == HALF))
        yield sampled.PICK_ENTRIES(index, index, dtypes.widened(dtype), dtype)
        yield selection.COPY_ROWS(dtype, index, index, INT32)
        yield rows(dtype, index)
        if dtype != COMPLEX:
            yield from gathers(dtype, dtype, dtype, index, reduction=Reduction("max"))
            yield from gathers(dtype, dtype, dtype, index, reduction=Reduction("min", index))
    yield from gathers(FLOAT32, FLOAT32, FLOAT32, reduction=Reduction("gradient", INT32), strided=True)
    yield from (csr2dense.FILL_ROWS(COMPLEX), entries.MARK_ROWS(INT32))
    yield from (selection.MEASURE_ROWS(INT32), entries.FIND_ENTRIES(INT32, INT64, HALF))


def algebra_instances():
    for dtype, index in (EXACT[0], INT32), (EXACT[1], INT64), (HALF, INT32), (COMPLEX, INT64):
        sums, real = dtypes.sum_type(dtype), dtypes.real(dtype)
        yield mapping.PAIR_ENTRIES(index, index, dtype, dtype, sums, dtype, int(Binary.MUL))
        yield stacking.PLACE_BLOCK(dtype, INT32, index, COMPLEX, index, INT64)
        types = template("FilterTypes", dtype, index, dtype, INT32, index, dtype, index, index)
        yield filtering.NUMBER_COLUMNS(INT64, index)
        yield filtering.COUNT_KEPT(types, dtype == HALF)
        maximum = template("Merged", int(Binary.MAX), dtypes.widened(dtype), False)
        for rule in maximum, *{"b": ["Nonzero<true>"], "i": ["Between<true>"]}.get(dtype.kind, ["Renumbered<false>"]):
            yield from (filtering.MARK_KEPT(types, rule), filtering.PLACE_KEPT(types, rule))
        total = "Sum<0, double>", real, dtypes.FLOAT64, index
        least = template("Extreme", "Order<7, true>", real), real, real, index
        for fold in total, least:
            yield from (columns.ADD_TO_COLUMNS(*fold, False), columns.FINISH_COLUMNS(*fold))
        yield from (columns.ADD_TO_COLUMNS(*total, True), row_folds.FOLD_CHUNKS(*total, index))
        yield from (kernel(*total, index, index == INT32) for kernel in (bands.ADD_BANDS, bands.JOIN_BANDS))
        yield from (accumulation.TOTAL_SPANS(index), accumulation.SCAN_SPANS(index))
        yield row_folds.FOLD_ROWS(template("Extreme", "Order<6, false>", dtype, True), dtype, INT64, index, index)
        types = template("FactorTypes", dtype, sums, *[index] * 4)
        yield from (to_dense.ADD_SLABS(types, dtype, index == INT64), to_dense.MIRROR(dtype))
        yield from (to_sparse.COUNT_TERMS(types), to_sparse.ADD_STRETCHES(types, index))
        yield from (to_sparse.RANK_ROWS(types, index, True), to_sparse.MERGE_ROWS(types, index, True, 8))
        yield to_sparse.MARK_COLUMNS(types, index, index == INT64)
    for dtype in FLOAT32, COMPLEX:
        line = layout((9,), dtype)
        for function in Function.LOG1P, Function.EXPM1, Function.SIGN, Function.RINT:
            forms = (Form(line, function, False),) * 3
            yield plan_elementwise((9,), line, forms, (Arithmetic.POWER, Arithmetic.DIVIDE), dtype).instance


def solver_instances():
    for dtype in FLOAT32, COMPLEX:
        slices = dtype, HALF, np.dtype("int16"), INT64
        yield from (MEASURE_STEP(dtypes.real(dtype), *slices, fused) for fused in (False, True))
        yield LAY_SLICES(*slices, HALF, INT32)
        yield TAKE_STEP(dtype, dtypes.real(dtype))
        yield from (blocks.DRAW(dtype), blocks.BLEND_BLOCKS(dtypes.precise(dtype), dtype))


def graph_instances():
    yield adjacency.BUILD_ADJACENCY()
    yield from aggregation("Sum", torch.bfloat16, (1, 128), True).instances
    yield from aggregation("Extreme", torch.float32, (3, 5), False).instances
    yield aggregation("ExtremeGradient", torch.float64, (2, 8), True).instances[0]
    yield from aggregation("EdgeDot", torch.float16, (2, 1000), False).instances
    problems = {
        "Attend": Problem("Dot", torch.float16, 4, 32, 24, False, False, True, True),
        "TargetGradient": Problem("Additive", torch.float64, 3, None, 7, False, False, False, False),
        "SourceGradient": Problem("Rectified", torch.float32, 4, 32, 32, True, True, True, False),
    }
    for name, problem in problems.items():
        yield from attention(name, problem, (1.0, 0.2, 1.0, 0)).instances


def instances():
    for dtype, index, shape in (HALF, INT32, (8, True, 2, False)), (BFLOAT16, INT64, (2, False, 4, True)):
        types = product_types(dtype, dtype, dtype, index, index, index)
        yield windows.MULTIPLY_WINDOWS(template("WindowShape", types, *shape, 640, 1))
        yield from (windows.FILL_WINDOWS(dtype, index, index), column_major.COUNT_LINES(index, index))
    for dtype, index in (EXACT[0], INT32), (HALF, INT32), (COMPLEX, INT64):
        if dtype in FLOATING:
            types = product_types(dtype, dtype, dtype, index, index)
            yield from (
                merge_path.FIND_CHUNKS(index),
                merge_path.MERGE_PATH(types, 8),
                merge_path.JOIN_CHUNKS(types, 8),
            )
        yield column_major.MULTIPLY_COLUMNS(product_types(dtype, dtype, dtype, index, index), 2, 4, False)
    for dtype in FLOATING + EXACT:
        yield from gathers(dtype, dtype, dtype)
    for dtype in FLOATING:
        yield from (gathers(dtype, dtype, dtype, reduction=it)[0] for it in (REPAIR, UPDATE))
        yield tile(dtype, 128, 4)
        yield filling.FILL_TILES(dtype, INT32, INT32, dtype)
        yield filling.MEND(dtype, INT32, INT64, dtype, dtypes.sum_type(dtype), dtype)
    for dtype, row_bytes in [(HALF, 2), (FLOAT32, 4), (FLOAT32, 32)]:
        yield tile(dtype, row_bytes, 1)
    for dtype, width in (FLOAT32, 32), (FLOAT32, 128), (HALF, 16), (BFLOAT16, 64):
        shape = structured.shape_for(dtype, width)
        yield from (structured.STRUCTURED(str(shape)), structured.SPLIT_OPERAND(shape.tile, dtype))
    yield from (structured.SPLIT_VALUES(FLOAT32, INT32), structured.SPLIT_VALUES(HALF, INT64))
    yield from gathers(FLOAT32, FLOAT32, FLOAT32, rows=3)
    yield from gathers(HALF, HALF, HALF, carries=True)
    for dtype in EXACT[0], HALF, FLOAT32, INT64, COMPLEX:
        types, vector = product_types(dtype, dtype, dtype), min(4, 16 // dtype.itemsize)
        shape = GatherShape(8, vector, 1, 4, False, 1, False, False, 2, ragged=True)
        yield gather.instances(types, SUM, shape._replace(stores_columns=True))[0]
        yield gather.instances(types, SUM, shape._replace(one_value=True, short_columns=True, fetches_ahead=True))[0]
        yield padding.PAD_ROWS(dtype.itemsize, vector, 16)
    yield RESIDENT(template("TileShape", product_types(HALF, HALF, HALF), 128, 4, True))
    yield row_order.ORDER_ROWS(INT64, row_order.FINE_GRADE_BITS)
    yield from (communities.VOTE(31), timer.FLUSH_CACHE(4), OPERATE(INT32))
    for lanes, listed in zip([1, 2, 4, 16, 32], itertools.cycle([False, True])):
        yield from gathers(FLOAT32, FLOAT32, FLOAT32, lanes=lanes, listed=listed)
    yield from gathers(INT64, HALF, COMPLEX, index=INT64)
    yield from gathers(HALF, BFLOAT16, HALF)
    yield from dense_instances()
    yield from workload_instances()
    yield from algebra_instances()
    yield from solver_instances()
    yield from graph_instances()
    for index in (INT32, INT64):
        yield validation.VALIDATE(index, index)
        yield row_order.ORDER_ROWS(index)
        yield from (step(index, index, index, COMPLEX if index == INT32 else index) for step in column_sort.STEPS)
        yield transposition.FIND_STARTS(index, index)
        yield transposition.COUNT_COLUMNS(index)
        yield transposition.PLACE_ENTRIES(index, index, index)
        yield transposition.TAKE(COMPLEX, index)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEGPU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_every_kernel_has_an_instance():
    assert {instance.name for instance in instances()} == kernel_names()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("instance", list(instances()), ids=lambda instance: instance.expression)
def test_it_compiles(instance, architecture):
    binary = compiler.build(instance, architecture)
    assert binary.cubin.startswith(b"\x7fELF") and binary.symbol.encode() in binary.cubin


@pytest.fixture(scope="module")
def nvrtc_12():
    """A process in which cuda-bindings finds NVRTC 12 loaded already, and takes it."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc-cu12")
    library = next(str(file.locate()) for file in files if file.name == "libnvrtc.so.12"), ctypes.RTLD_GLOBAL
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), ctypes.CDLL, library) as pool:
        assert pool.submit(compiler.nvrtc_version).result() == importlib.metadata.version("nvidia-cuda-nvrtc-cu12")
        yield pool


@pytest.mark.parametrize("instance", list(instances()), ids=lambda instance: instance.expression)
def test_it_compiles_with_cuda_12(nvrtc_12, instance):
    binary = nvrtc_12.submit(compiler._compile, instance, 90).result()
    assert binary.cubin.startswith(b"\x7fELF") and binary.symbol.encode() in binary.cubin


def test_a_kernel_that_does_not_compile_is_named_with_the_log():
    with pytest.raises(RuntimeError, match=r'(?s)could not compile missing<int>:.*"missing" is undefined'):
        compiler.build(timer.FLUSH_CACHE(4)._replace(expression="missing<int>"), 90)


@pytest.mark.parametrize(("architecture", "need"), [(70, "a GPU from sm_75 on"), (999, "a newer nvidia-cuda-nvrtc")])
def test_a_gpu_that_nvrtc_does_not_know_is_named(architecture, need):
    with pytest.raises(RuntimeError, match=f"sm_{architecture}; it needs {need}"):
        compiler.build(row_order.ORDER_ROWS(INT32), architecture)


def test_a_second_build_comes_from_the_disk(monkeypatch):
    first = compiler.build(row_order.ORDER_ROWS(INT32), 90)
    monkeypatch.delattr(compiler, "_compile")
    assert compiler.build(row_order.ORDER_ROWS(INT32), 90) == first


def test_a_patch_release_of_the_compiler_has_entries_of_its_own(cache, monkeypatch):
    assert re.fullmatch(r"1\d\.\d+\.\d+", version := compiler.nvrtc_version())
    compiler.build(timer.FLUSH_CACHE(4), 90)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version + "1")
    compiler.build(timer.FLUSH_CACHE(4), 90)
    assert len(list(cache.iterdir())) == 2


def test_the_users_own_files_in_the_cache_are_left_alone(cache):
    files = [cache / name for name in ("tmp/notes.txt", "entries/ab/cd", "0" * 64, f"{'0' * 64}.cubin")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
        os.utime(file, (0, 0))
    compiler.build(timer.FLUSH_CACHE(4), 90)
    assert [file.read_text() for file in files] == ["mine"] * 4


def test_a_full_cache_drops_its_own_entries_that_were_used_longest_ago(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2500)
    for key in "ab":
        disk_cache.write(key, bytes(1000))
    (cache / "mine").write_bytes(bytes(9000))
    for path in cache.iterdir():
        os.utime(path, (0, 0))
    disk_cache.read("a")
    disk_cache.write("c", bytes(1000))
    assert [bool(disk_cache.read(key)) for key in "abc"] == [True, False, True] and (cache / "mine").exists()


def test_a_damaged_cache_is_not_trusted(cache):
    first = compiler.build(row_order.ORDER_ROWS(INT32), 90)
    (entry,) = (path for path in cache.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-100])
    assert len(compiler.build(row_order.ORDER_ROWS(INT32), 90).cubin) == len(first.cubin)


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    cache.write_text("a file in the folder's place")
    assert compiler.build(row_order.ORDER_ROWS(INT32), 90).cubin.startswith(b"\x7fELF")


def test_processes_that_fill_one_cache_at_once_leave_it_whole():
    script = """
        from sparsegpu.runtime.jit import compiler
        from sparsegpu.runtime import dtypes
        from sparsegpu.structure.transposition.transposition import TAKE
        for name in "int8", "int16", "int32", "float32", "float64", "complex64":
            print(len(compiler.build(TAKE(dtypes.named(name), dtypes.INT32), 90).cubin))
    """
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, *others = pool.map(run_script, [script] * 3)
    assert others == [first] * 2
    assert run_script("from sparsegpu.runtime.jit import compiler; del compiler._compile" + dedent(script)) == first
