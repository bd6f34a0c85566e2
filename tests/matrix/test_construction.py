import numpy as np
import pytest
import scipy.sparse
import torch
from support import (
    EXACT,
    FLOATING,
    assert_product,
    assert_same,
    host,
    put,
    random_dense,
    random_sparse,
    skip_if_emulated,
)

import sparsegpu as sg

DENSE = random_sparse(6, 8)
CSR = scipy.sparse.csr_array(DENSE)


def from_arrays(device, *arrays, **keywords):
    return sg.CSRArray(tuple(put(np.asarray(array), device) for array in arrays), device=device, **keywords)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_every_scipy_format(device, format, kind):
    matrix = sg.CSRArray(getattr(scipy.sparse, f"{format}_{kind}")(DENSE), device=device)
    assert matrix.device == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert_same(matrix.toarray(), DENSE)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_cupy_sparse_matrices(device, format):
    source = pytest.importorskip("cupyx.scipy.sparse").csr_matrix(CSR).asformat(format)
    assert_same(sg.CSRArray(source, device=device).toarray(), DENSE)


@pytest.mark.parametrize("layout", ["strided", "sparse_csr", "sparse_csc", "sparse_coo", "sparse_bsr"])
def test_pytorch_tensors(device, layout):
    source = torch.tensor(DENSE, device=device)
    if layout != "strided":
        source = source.to_sparse(layout=getattr(torch, layout), blocksize=(2, 2) if "bsr" in layout else None)
    assert_same(sg.CSRArray(source, device=device).toarray(), DENSE)


def test_a_pytorch_tensor_that_is_not_coalesced(device):
    skip_if_emulated("PyTorch's CUDA tensors", device)
    source = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], [1.0, 2.0, 3.0], (2, 2), device=device)
    assert_same(sg.CSRArray(source, device=device).toarray(), np.array([[0, 2], [4, 0]], "float32"))


@pytest.mark.parametrize("dtype", FLOATING + EXACT, ids=str)
def test_dense_arrays_of_every_type(device, dtype):
    dense = random_sparse(6, 8, dtype)
    matrix = sg.CSRArray(put(np.asfortranarray(dense), device), device=device)
    assert (matrix.shape, matrix.ndim, matrix.dtype, matrix.nnz) == ((6, 8), 2, dtype, (dense != 0).sum())
    assert_same(matrix.toarray(), dense)


@pytest.mark.parametrize("index_type", ["int8", "uint16", "int32", "int64", "uint64"])
def test_three_arrays_with_any_index_type(device, index_type):
    matrix = from_arrays(device, CSR.data, CSR.indices.astype(index_type), CSR.indptr.astype(index_type), shape=(6, 8))
    assert matrix.indices.dtype == matrix.indptr.dtype == np.int32
    assert_same(matrix.toarray(), DENSE)


def test_lists_with_no_shape(device):
    assert_same(sg.CSRArray(([1, 2], [0, 2], [0, 1, 2]), device=device).toarray(), [[1, 0, 0], [0, 0, 2]])
    assert_same(sg.CSRArray(([1.0], ([1], [2])), device=device).toarray(), [[0.0, 0, 0], [0, 0, 1]])
    assert sg.CSRArray(([], ([], [])), (3, 4), device=device).nnz == 0


def test_another_csrarray_is_copied(device):
    original = sg.CSRArray(DENSE, device=device)
    copy = sg.CSRArray(original.T, dtype="float64", device=device)
    original.data *= 0
    assert_same(copy.toarray(), DENSE.T.astype("float64"))


@pytest.mark.parametrize("dtype", FLOATING + EXACT[1:3], ids=str)
def test_duplicates_are_summed(device, dtype):
    matrix = from_arrays(device, np.array([1, 2, 3], dtype), [0, 0, 0], [0, 3], shape=(1, 2))
    assert matrix.nnz == 1
    assert_same(matrix @ put(np.ones(2, dtype), device), np.array([6], dtype))


def test_unsorted_columns_are_sorted_and_the_source_is_not_changed(device):
    order = np.concatenate([np.arange(a, b)[::-1] for a, b in zip(CSR.indptr, CSR.indptr[1:], strict=False)])
    arrays = [put(array, device) for array in (CSR.data[order], CSR.indices[order], CSR.indptr)]
    matrix = sg.CSRArray(tuple(arrays), (6, 8), device=device, copy=False)
    assert_same(matrix.indices, CSR.indices)
    assert_same(matrix.data, CSR.data)
    assert_same(arrays[0], CSR.data[order])
    assert_same(arrays[1], CSR.indices[order])


def test_triplets_listed_column_by_column(device):
    entries = CSR.tocsc().tocoo()
    data, row, col = (put(array, device) for array in (entries.data, entries.row, entries.col))
    assert_same(sg.CSRArray((data, (row, col)), (6, 8), device=device).data, CSR.data)


def test_duplicates_are_summed_before_a_cast_to_a_coarser_type(device):
    assert_same(from_arrays(device, [1e8 + 1, -1e8], [0, 0], [0, 2], dtype="float32").data, np.ones(1, "float32"))


def test_explicit_zeros_stay(device):
    assert from_arrays(device, [0.0, 1.0, -1.0], [1, 0, 0], [0, 1, 3], shape=(2, 2)).nnz == 2


@pytest.mark.parametrize("copy", [True, False])
def test_values_given_as_every_second_element(device, algorithm, copy):
    spaced = put(np.repeat(CSR.data, 2) * np.tile(np.array([1, np.nan], "float32"), CSR.nnz), device)[::2]
    matrix = sg.CSRArray((spaced, put(CSR.indices, device), put(CSR.indptr, device)), (6, 8), device=device, copy=copy)
    b, x = random_dense((8, 3)), random_dense((3, 6))
    assert_product(sg.matmul(matrix, put(b, device), algorithm=algorithm), DENSE, b)
    assert_product(sg.matmul(put(x, device), matrix, algorithm=algorithm), x, DENSE)


@pytest.mark.parametrize("copy", [True, False])
def test_only_copy_false_shares(device, copy):
    arrays = tuple(put(array, device) for array in (CSR.data, CSR.indices, CSR.indptr))
    matrix = sg.CSRArray(arrays, (6, 8), device=device, copy=copy)
    pattern = matrix._pattern()
    for given, held in zip(arrays, (matrix.data, pattern.indices, pattern.indptr), strict=True):
        assert bool(np.may_share_memory(given, held)) != copy


def test_values_in_the_other_byte_order(device):
    matrix = sg.CSRArray((CSR.data.astype(">f4"), CSR.indices.astype(">i4"), CSR.indptr), (6, 8), device=device)
    b, out = random_dense((8, 3)), np.empty((6, 3), ">f4")
    sg.matmul(matrix, b.astype(">f4"), out)
    assert_product(out.astype("float32"), DENSE, b)


@pytest.mark.parametrize(
    ("indices", "indptr", "message"),
    [
        ([0, 3, 1], [0, 2, 3], "indices holds 3, but must be at least 0 and below 3"),
        ([0, -1, 1], [0, 2, 3], "indices holds -1"),
        ([0, 1 + (1 << 32), 1], [0, 2, 3], "indices holds 4294967297"),
        ([0, 1, 2], [0, 4, 3], "indptr must not fall"),
        ([0, 1, 2], [0, -(1 << 40), 3], "indptr must not fall"),
        ([0, 1, 2], [1, 2, 3], "indptr must start at 0"),
        ([0, 1, 2], [0, 1, 2], "indptr ends at 2, but there are 3 entries"),
        ([0, 1, 2], [0, 1, 1 << 30], "indptr ends at 1073741824"),
        ([0, 1, 2], [0, 3], r"indptr has 2 elements, but the shape \(2, 3\) needs 3"),
        ([0, 1], [0, 1, 2], "data has 3 elements, but indices has 2"),
    ],
)
def test_a_bad_structure_is_refused_and_the_device_still_works(device, indices, indptr, message):
    with pytest.raises(ValueError, match=message):
        from_arrays(device, np.ones(3), indices, indptr, shape=(2, 3))
    assert host(sg.CSRArray(np.eye(2), device=device) @ put(np.ones(2), device)).all()


@pytest.mark.parametrize(
    ("row", "col", "message"), [(2, 0, "row holds 2"), (-1, 0, "row holds -1"), (0, 3, "col holds 3")]
)
def test_bad_coordinates_are_refused(device, row, col, message):
    data, row, col = (put(np.array([value]), device) for value in (1.0, row, col))
    with pytest.raises(ValueError, match=message):
        sg.CSRArray((data, (row, col)), (2, 3), device=device)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["matrix.mtx"], TypeError, "source must be a sparse matrix"),
        ([np.ones(3)], ValueError, "source must have 2 dimensions"),
        ([(3, 4, 5, 6)], ValueError, "source, as a tuple"),
        ([DENSE, (8, 6)], ValueError, r"shape is \(8, 6\), but source has the shape \(6, 8\)"),
        ([sg.CSRArray(DENSE, device="cpu"), np.array([6, 9])], ValueError, "but source has the shape"),
        ([[[1], [1, 2]]], ValueError, "source is not an array"),
        ([DENSE, (6, -8)], ValueError, "shape must be two extents"),
        ([DENSE, (6.0, 8)], TypeError, "shape must be two integers"),
        ([DENSE, None, "U3"], TypeError, "dtype has the type"),
        ([DENSE * 1j, None, "float32"], TypeError, "discard the imaginary part"),
        ([([1.0], [0.5], [0, 1])], TypeError, "indices must hold integers"),
        ([([], [], [0])], ValueError, "shape must be given"),
        ([torch.eye(2, requires_grad=True).to_sparse()], ValueError, "source requires a gradient"),
    ],
)
def test_bad_arguments_are_named(device, arguments, error, message):
    with pytest.raises(error, match=message):
        sg.CSRArray(*arguments, device=device)


@pytest.mark.parametrize(("dtype", "values"), [("uint64", [2**63 + 1, 1]), ("int64", [2**53 + 1, 1.0])])
def test_a_list_of_large_integers_is_not_rounded(device, dtype, values):
    for source in (values, [0, 1], [0, 2]), (values, ([0, 0], [0, 1])), [values]:
        matrix = sg.CSRArray(source, dtype=dtype, device=device)
        assert matrix.data.tolist() == values
    matrix.data = values[::-1]
    assert matrix.data.tolist() == values[::-1]
    with pytest.raises(ValueError, match=f"data holds a number that {dtype} can't"):
        sg.CSRArray([[2**63 + 1, -1]], dtype=dtype, device=device)
