"""Products with a dense operand, transposes and contractions."""

import numpy as np
from forcing import CANDIDATES
from support import host
from tensors import assert_einsum, random_shape

import sparsegpu as sg
from stress_cases.case import pick

CONTRACTIONS = ["ij,jk->ik", "bij,bjk->bik", "ijk->j", "ij,ji->", "ijk,kl->lji", "ij,j->ij", "iij->ji", "ijk,ijl->lk"]


def product(case):
    """Through each entry point, on either side, into an output that holds something. Some calls are replays."""
    family, rng, (matrix, s) = case.family, case.rng, case.matrix()
    matrix = case.built(matrix.tuned) if family.method in CANDIDATES or family.method == "raced" else matrix
    turned, call = bool(rng.integers(2)), pick(rng, ["matmul", "rmatmul", "csrmm2", "csrmmB"])
    s, algorithm = s.T if turned else s, "cusparse" if family.method == "cusparse" else "auto"
    alpha, beta = case.scalar(1), case.scalar(0)
    b = case.numbers((s.shape[1], family.width), family.operand, wild=True)
    old = case.numbers((s.shape[0], family.width), family.out, wild=not beta)
    settings, layout = {"alpha": alpha, "beta": beta, "algorithm": algorithm}, rng.integers(1 << 32)
    earlier = []  # kept, so that each turn has other addresses
    for arrays in [(b[::-1], old[::-1])] * pick(rng, [0, 0, 3]) + [(b, old)]:
        case.rng = np.random.default_rng(layout)
        earlier.append((dense := case.given(arrays[0]), out := case.placed(arrays[1], True)))
        if call == "matmul":
            sg.matmul(matrix.T if turned else matrix, dense, out.array, **settings)
        elif call == "rmatmul":
            sg.matmul(dense.T, matrix if turned else matrix.T, out.array.T, **settings)
        elif call == "csrmm2":
            sg.csrmm2(matrix, dense.T, out.array, turned, True, **settings)
        else:
            sg.csrmmB(dense, matrix, out.array.T, True, not turned, **settings)
    del matrix
    case.overwrite_freed(s)
    case.check_product(case.values_of(out), s, case.wide(b), alpha, beta, old)


def _times(case, matrix, s):
    b = case.numbers((s.shape[1], case.family.width), case.family.operand, wild=True)
    dense, b = case.given(b), case.wide(b)
    result = host(matrix @ dense) if case.rng.random() < 0.5 else host(dense.T @ matrix.T).T
    assert result.dtype == case.dtype
    case.check(result, s @ b, abs(s) @ abs(b))


def minibatch(case):
    matrix, s = case.matrix()
    rows = case.rng.integers(-s.shape[0], s.shape[0], case.rng.integers(40)) if s.shape[0] else np.zeros(0, int)
    matrix, s = matrix[rows], s[rows]
    _times(case, *((matrix.T, s.T) if case.rng.random() < 0.5 else (matrix, s)))


def streamed(case):
    matrix, s = case.matrix()
    block_bytes = 1 + (8 * s.nnz + 99 * s.shape[0]) // pick(case.rng, [1, 3])
    matrix = case.built(lambda: sg.StreamedCSR(matrix.to("cpu"), block_bytes, device=case.device))
    _times(case, *((matrix.T, s.T) if case.rng.random() < 0.5 else (matrix, s)))


def extreme(case):
    if case.dtype.kind == "c":
        return _times(case, *case.oriented())
    (matrix, s), how = case.oriented(), pick(case.rng, ["max", "min"])
    b = case.numbers((s.shape[1], case.family.width), case.family.operand, wild=True)
    result, b = sg.matmul(matrix, case.given(b), reduce=how), case.wide(b)
    del matrix
    case.overwrite_freed(s)
    expected, filled = np.zeros(result.shape, b.dtype), np.flatnonzero(np.diff(s.indptr))
    fold = np.maximum if how == "max" else np.minimum
    expected[filled] = fold.reduceat(s.data[:, None] * b[s.indices], s.indptr[filled], dtype=b.dtype)
    case.check(result, expected, abs(expected))


def sampled(case):
    (matrix, s), family = case.oriented(), case.family
    x, y = (
        case.numbers((extent, family.width), dtype, True)
        for extent, dtype in zip(s.shape, (family.values, family.operand), strict=True)
    )
    result = sg.sddmm(matrix, case.given(x), case.given(y).T)
    del matrix
    case.overwrite_freed(s)
    case.in_type(x.dtype, y.dtype)
    terms = case.wide(x)[s.tocoo().row] * case.wide(y)[s.indices]
    assert result.dtype == case.dtype
    case.check(result.data, terms.sum(1, terms.dtype), abs(terms).sum(1))


def transposed(case):
    rng, family = case.rng, case.family
    x = case.numbers(
        random_shape(rng, int(rng.integers(1, 6)), pick(rng, [30, 3000, 3000, 3000, 100_000])), family.values, True
    )
    axes = tuple(rng.permutation(x.ndim).tolist())
    out = case.placed(np.zeros_like(x.transpose(axes)), True)
    sg.transpose(case.given(x), axes, out.array)
    assert case.values_of(out).tobytes() == x.transpose(axes).tobytes()


def contracted(case):
    rng, family = case.rng, case.family
    subscripts = CONTRACTIONS[family.width % len(CONTRACTIONS)]
    extents = {label: pick(rng, [0, 1, 2, 3, 5, 8, 8, 17, 17, 32]) for label in "bijkl"}
    shapes = [[extents[label] for label in labels] for labels in subscripts.split("->")[0].split(",")]
    operands = [case.numbers(shape, family.values) for shape in shapes]
    arrays = list(map(case.given, operands))
    is_dot = subscripts == "ij,jk->ik" and rng.random() < 0.5
    assert_einsum(sg.tensordot(*arrays, 1) if is_dot else sg.einsum(subscripts, *arrays), subscripts, *operands)
