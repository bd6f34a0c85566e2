"""Runs every kernel and format on awkward shapes, and checks the results."""

import re
from unittest import mock

import numpy as np
import scipy.sparse
import torch
from forcing import CANDIDATES, choosing, forcing
from graph_support import SIZE, assert_right, awkward_edges, kernels, tensors_for
from support import ROOT, assert_product, assert_same, put, random_dense, with_row_lengths

import sparsegpu as sg
import sparsegpu.linalg
from sparsegpu import cusparse
from sparsegpu.graph import Graph
from sparsegpu.product.dispatch import multiply
from sparsegpu.product.kernels import sampled
from sparsegpu.runtime.arrays.library import view_of
from sparsegpu.runtime.jit.kernels import Launch
from sparsegpu.structure.transposition import transposition

# Empty rows, short ones and ones that are split over blocks, in extents that no tile divides.
S = with_row_lengths([0, 1, 3, 33, 200, 0, 2503, 40, 2, 650] * 4 + [0], 2503)


def gpu(*arguments, **keywords):
    return put(random_dense(*arguments, **keywords), "cuda")


def both_directions(matrix, s, width, **settings):
    b, x = gpu((s.shape[1], width), matrix.dtype), gpu((width, s.shape[0]), matrix.dtype)
    assert_product(sg.matmul(matrix, b, **settings), s, b)
    assert_product(sg.matmul(x, matrix, **settings), x, s)


def formats(names=CANDIDATES, algorithm="auto"):
    for dtype, width in ("float32", 1), ("float32", 36), ("float16", 7):
        s = scipy.sparse.csr_array((S.data.astype(dtype).astype("float32"), S.indices, S.indptr), S.shape)
        matrix = sg.CSRArray(s, dtype=dtype)
        both_directions(matrix, s, width, algorithm=algorithm)
        with choosing("transient"):
            both_directions(sg.CSRArray(s, dtype=dtype), s, width)
        rows = [6, *[1, 0, 2, 8] * 70, -1]  # a minibatch
        both_directions(matrix[rows], s[rows], width, algorithm=algorithm)
        for name in names:
            with forcing(name):
                both_directions(matrix.tuned(), s, width)
    few = with_row_lengths([2, 0, 700, 1], 30_001)  # neither F-order operand is copied
    both_directions(sg.CSRArray(few), few, 5, algorithm=algorithm)
    both_directions(sg.CSRArray(few).T, few.T, 5, algorithm=algorithm)


def columns():
    short = with_row_lengths([0, 1, 5, 2] * 67, 131)
    with choosing("column-major"):
        both_directions(sg.CSRArray(short), short, 11)


def layouts():
    alike = with_row_lengths([5, 0, 7, 6] * 525 + [3], 90)
    both_directions(sg.CSRArray(alike).T, alike.T, 35)  # turned in shared memory
    with choosing("padded"):
        both_directions(sg.CSRArray(S), S, 17)


def a_race():
    graph, b = with_row_lengths([1, 2, 0] * 40 + [121], 121), random_dense((2503, 5))
    assert_product(sg.CSRArray(graph).tuned() @ b[:121, 0], graph, b[:121, 0])


def by_cusparse():
    formats([], "cusparse")
    b = random_dense((2503, 5))
    b[S.indices[0], 0] = np.inf
    np.testing.assert_allclose(sg.matmul(sg.CSRArray(S), b, algorithm="cusparse"), S @ b, atol=1e-3)


def structure():
    matrix, entries, g = sg.CSRArray(S), S.tocoo(), gpu((41, 3), "complex128")
    with mock.patch.object(transposition, "CHUNK", 4099):
        assert_same(matrix.T.toarray(), S.T.toarray())
    twice = [put(np.tile(array, 2), "cuda") for array in (entries.data, entries.row, entries.col)]
    assert_same((sg.CSRArray((twice[0], twice[1:]), S.shape) - matrix).toarray(), S.toarray())
    assert_same(matrix[:, [9, 2, 2]].toarray(), S[:, [9, 2, 2]].toarray())
    assert_same((matrix > matrix[::-1]).toarray(), S.toarray() > S.toarray()[::-1])
    full, arrays = gpu(S.shape, order="F"), (matrix.data, matrix.indptr, matrix.indices)
    described = cusparse.cusparseCreate(), *S.shape, cusparse.cusparseCreateMatDescr()
    cusparse.cusparseScsr2dense(*described, *(array.data.ptr for array in (*arrays, full)), len(full))
    assert_same(full, S.toarray())
    assert_same(matrix.diagonal(), S.diagonal())
    np.testing.assert_allclose(matrix.var(axis=1).get(), S.toarray().var(axis=1), 1e-4)
    assert_product(sg.StreamedCSR(S.astype("complex128"), 150_000).T @ g, S.T, g)


def algebra():
    matrix, full = sg.CSRArray(S), S.toarray()
    assert_same(matrix.multiply(put(full, "cuda")).toarray(), full * full)
    assert_same(sg.hstack([matrix, sg.triu(matrix, 70)]).toarray(), np.hstack([full, np.triu(full, 70)]))
    for axis in None, 0, 1:
        np.testing.assert_allclose(matrix.sum(axis).get(), full.sum(axis), atol=1e-3)
        assert_same(matrix.max(axis), full.max(axis))
    np.testing.assert_allclose(matrix.T.copy().sum(0).get(), full.sum(1), atol=1e-3)  # short rows
    assert_same(matrix[:, ::3].toarray(), full[:, ::3])
    right = with_row_lengths([1, 0, 3, 2, 9] * 500 + [0, 0, 70], 3001)
    assert_product((matrix @ sg.CSRArray(right)).toarray(), full, right)
    assert_product(sg.matmul(matrix, sg.CSRArray(right), dense=True), full, right)
    assert_product(sg.matmul(matrix, matrix.T, dense=True), full, full.T)
    assert_product(sg.StreamedCSR(S, 40_000).T @ (g := gpu((41, 5))), full.T, g)


def solvers():
    square = scipy.sparse.diags_array([-1, 2.5 + np.arange(1301) / 9, -1], offsets=[-1, 0, 1], shape=(1301, 1301))
    matrix, b = sg.CSRArray(square), gpu((1301, 3), "float64")
    for M in "jacobi", sg.diags_array(1 / square.diagonal()):
        x, info = sg.linalg.cg(matrix, b, rtol=1e-9, M=M)
        assert info == 0 and abs(square @ x.get() - b.get()).max() < 1e-6
    x, info = sg.linalg.cg(matrix, b[:, 0], rtol=1e-9)
    assert info == 0 and abs(square @ x.get() - b[:, 0].get()).max() < 1e-6
    values, vectors = (it.get() for it in sg.linalg.eigsh(matrix, 2, tol=1e-4, seed=0))
    np.testing.assert_allclose(square @ vectors, vectors * values, atol=0.02)


def sampled_and_extreme():
    matrix = sg.CSRArray(S)
    for depth in 1, 7, 68, 1100:
        x, y = gpu((41, depth)), gpu((2503, depth))
        np.testing.assert_allclose(
            sg.sddmm(matrix, x, y.T).data.get(), (x.get() @ y.get().T)[S.nonzero()], atol=1e-4 * (1 + depth // 100)
        )
        winners, back = gpu(x.shape, "int32"), gpu(y.shape)
        with matrix._storage.context() as context:
            multiply(context, matrix._oriented, view_of(y), view_of(x), reduce="max", winners=view_of(winners))
            multiply(
                context, matrix.T._oriented, view_of(x), view_of(back), reduce="gradient", winners=view_of(winners)
            )
        assert np.isfinite(back.get()).all()
    with mock.patch.multiple(sampled, _LAUNCH_BYTES=-1 << 40, _BAND_BYTES=200_000):  # from the whole product
        np.testing.assert_allclose(sg.sddmm(matrix, x, y.T).data.get(), (x.get() @ y.get().T)[S.nonzero()], atol=1e-3)


def dense():
    shapes = [((67, 45), "float32"), ((3, 301, 130), "float16"), ((5003, 5101), "uint8"), ((2503, 2519), "float32")]
    shapes += [((30_004, 3), "uint8"), ((5, 20_004), "float16")]
    for shape, dtype in shapes:
        assert_same(sg.transpose(x := gpu(shape, dtype)), x.get().T)
    cases = {
        "ij->": [(301, 1003)],
        "ijk->j": [(37, 5, 1001)],
        "ij,ji->i": [(301, 403), (403, 301)],
        "ijk,kl->lji": [(131, 301, 7), (7, 5)],
        "bij,bjk->bik": [(9001, 3, 5), (9001, 5, 3)],
        "ij,jk->ki": [(131, 301), (301, 203)],
        "ij,kj->ki": [(13, 9001), (11, 9001)],
    }
    for subscripts, shapes in cases.items():
        operands = [gpu(shape) for shape in shapes]
        expected = np.einsum(subscripts, *(array.get().astype(float) for array in operands))
        np.testing.assert_allclose(sg.einsum(subscripts, *operands).get(), expected, atol=1e-2)


def graphs():
    shapes = {
        "weighted mean": (3, 5, torch.float32),
        "weighted max": (2, 4, torch.float64),
        "edge_dot": (1, 301, torch.float32),
        "biased attention": (3, 12, torch.float32),
        "biased gat": (2, 7, torch.float16),
        "gatv2": (5, 8, torch.float32),
    }
    with kernels() as where:
        edge_index = awkward_edges(where, hub=2503)  # of so many pieces that a whole block merges them
        for case, shape in shapes.items():
            g = Graph(edge_index, SIZE)
            assert_right(case, g, edge_index, tensors_for(case, g, where, *shape))


def kernel_names():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "sparsegpu").rglob("*.cuh"))
    return set(re.findall(r"(\w+)\(const __grid_constant__", sources))


def run_our_own():
    """Fails if the package has a kernel that this does not launch."""
    launched, call = set(), Launch._queue

    def noting(launch, *arguments, **fields):
        launched.add(launch.instance.name)
        call(launch, *arguments, **fields)

    with mock.patch.object(Launch, "_queue", noting):
        for part in formats, columns, layouts, a_race, structure, algebra, solvers, sampled_and_extreme, dense, graphs:
            part()
    assert launched == kernel_names(), f"not launched: {kernel_names() - launched}"
    return launched
