"""The calls that stand in for cuSPARSE's and cuTENSOR's old ones."""

import numpy as np
from support import assert_product, assert_same, precise, put
from tensors import assert_close

from sparsegpu import cusparse, cutensor
from stress_cases.case import pick
from stress_cases.libraries import HAS_GPU

LETTERS = {"float32": "S", "float64": "D", "complex64": "C", "complex128": "Z"}
UNARY = {cutensor.OP_IDENTITY: np.positive, cutensor.OP_CONJ: np.conj, cutensor.OP_NEG: np.negative}


def by_pointers(case):
    """Column-major arrays with padding, which must stay as it is."""
    rng, (_, s) = case.rng, case.matrix()
    if case.device == "cpu":
        return
    dtype, base, n = case.family.values, int(rng.integers(2)), case.family.width
    s = s[:300, :2000].astype(dtype)
    s.data = case.numbers(s.nnz, dtype)
    arrays = [put(it, "cuda") for it in (s.data, (s.indptr + base).astype("i4"), (s.indices + base).astype("i4"))]
    handle, descriptor = cusparse.cusparseCreate(), cusparse.cusparseCreateMatDescr()
    cusparse.cusparseSetMatType(descriptor, cusparse.CUSPARSE_MATRIX_TYPE_GENERAL)
    cusparse.cusparseSetMatIndexBase(descriptor, base)
    cusparse.cusparseSetStream(handle, case.streams.cupy.ptr if case.streams else 0)
    sparse = descriptor, *(it.data.ptr for it in arrays)

    def padded(rows, columns):
        values = np.asfortranarray(case.numbers((rows + rng.integers(1, 4), columns), dtype))
        return values, put(values, "cuda")

    (m, k), letter = s.shape, LETTERS[dtype.name]
    old, filled = padded(m, k)
    getattr(cusparse, f"cusparse{letter}csr2dense")(handle, m, k, *sparse, filled.data.ptr, len(old))
    assert_same(filled, np.concatenate([s.toarray(), old[m:]]))
    if HAS_GPU:
        flags = rng.integers(3, size=2).tolist()
        a = [s, s.T, s.conj().T][flags[0]]
        (b, on_gpu), (old, c) = padded(*(n, a.shape[1])[:: 1 if flags[1] else -1]), padded(a.shape[0], n)
        alpha, beta, b = case.scalar(1), case.scalar(0), b[: n if flags[1] else a.shape[1]]
        getattr(cusparse, f"cusparse{letter}csrmm2")(
            handle, *flags, m, n, k, s.nnz, alpha, *sparse, on_gpu.data.ptr, len(on_gpu), beta, c.data.ptr, len(old)
        )
        assert_product(c[: a.shape[0]], a.toarray(), [b, b.T, b.conj().T][flags[1]], alpha, beta, old[: a.shape[0]])
        assert_same(c[a.shape[0] :], old[a.shape[0] :])
    cusparse.cusparseDestroyMatDescr(descriptor)
    cusparse.cusparseDestroy(handle)


def by_descriptors(case):
    rng, family = case.rng, case.family
    extents = {mode: pick(rng, [1, 2, 5, 8, 17, 32]) for mode in "xyz"}
    code = list(UNARY)[family.number % len(UNARY)]

    def operand(modes, is_written=False):
        """The call's arguments, the array where it lies, and its values over the axes x, y and z."""
        modes = "".join(rng.permutation(list(modes)))
        values = case.numbers([extents[mode] for mode in modes], family.values)
        placed = case.placed(values, is_written)
        described = placed.array, cutensor.create_tensor_descriptor(placed.array, code), cutensor.create_mode(*modes)
        return described, placed, UNARY[code](spread(values, modes))

    def spread(values, modes):
        shape = [extents[mode] if mode in modes else 1 for mode in "xyz"]
        return precise(values).transpose(np.argsort(list(modes))).reshape(shape)

    kind = pick(rng, ["binary", "trinary", "contraction", "reduction"])
    (A, _, a), (B, _, b) = operand("xy" if kind == "contraction" else "xyz"), operand("yz")
    C, out, c = operand("xyz" if kind.endswith("nary") else "xz", True)
    if kind == "binary":
        cutensor.elementwise_binary(2, *A, -3, *C, out=C[0])
        terms = 2 * a
    elif kind == "trinary":
        cutensor.elementwise_trinary(2, *A, 0.5, *B, -3, *C, out=C[0], op_AB=cutensor.OP_MUL)
        terms = a * b
    elif kind == "contraction":
        cutensor.contraction(2, *A, *B, -3, *C)
        terms = 2 * a * b
    else:
        cutensor.reduction(2, *A, -3, *C)
        terms = 2 * a
    summed = () if kind.endswith("nary") else 1
    expected, magnitude = terms.sum(summed, keepdims=True) - 3 * c, abs(terms).sum(summed, keepdims=True) + 3 * abs(c)
    found = case.values_of(out)
    assert_close(
        spread(found, [chr(it) if isinstance(it, int) else it for it in C[2]]).astype(found.dtype), expected, magnitude
    )
