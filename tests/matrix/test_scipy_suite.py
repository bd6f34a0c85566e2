"""SciPy's own `TestCSR`, as it is installed. docs/migrating.md has each difference that is named here."""

import functools

import numpy as np
import pytest
import scipy
from everyday import is_emulated
from scipy_adapter import NAMES, TYPES, suite, suite_on
from support import skip_if_emulated

from sparsegpu.matrix.methods.operands import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")

IS_KNOWN = scipy.__version__.startswith("1.17.")  # another version's tests may differ under the same names
ROWS_ARE_2D = "a row or a column is a matrix"
EXPECTED_FAILURES = {
    "item assignment is left out": """
        assign_1d_slice assign_empty fancy_assign_empty fancy_assign_list fancy_assign_ndarray fancy_assign_slice
        fancy_assignment_dtypes fancy_indexing_2d_assign fancy_indexing_multidim_set fancy_indexing_seq_assign
        fancy_indexing_set index_scalar_assign negative_index_assignment scalar_assign_2 self_self_assignment
        sequence_assignment set_slice setelement slice_assign_2 slice_assignment slice_scalar_assign
        sparsity_modifying_assignment""",
    "setdiag and resize are left out": "setdiag setdiag_comprehensive setdiag_cooconvert setdiag_noconvert resize",
    "other formats are left out": """
        constructor1_base empty_arithmetic matmat_sparse size_zero_conversions sparse_format_conversions tobsr""",
    ROWS_ARE_2D: """
        ellipsis_fancy_slicing ellipsis_slicing fancy_indexing get_horiz_slice get_vert_slice iterator slicing_2
        slicing_3""",
    "an index can't hold None": "None_slicing",
    "A[..., ...] is the whole matrix": "multiple_ellipsis_slicing",
    "a cast from complex to real is refused": """
        astype astype_immutable from_array from_list from_matrix from_sparse sum_dtype_pair_of_dtypes""",
    "SciPy's factorisations take only its own matrices": "expm inv solve",
    "each index array has the narrowest type": "constructor_largecol constructor_smallcol scalar_idx_dtype",
    "it prints as one line": "repr str str_maxprint",
    "indptr must cover all entries": "constructor5 constructor6",
    "a matrix is always canonical": "has_canonical_format has_sorted_indices",
    "extremes along an axis are dense": "minmax_container_type nanminmax",
    "bool(A) is true": "bool",
    "float16 is supported": "dtype_check",
    "in a product, integers take a floating operand's type": "mu",
    "dense *= A writes into the dense array": "inplace_dense",
    "out must be of the result's kind": "mean_out",
}
REASONS = {f"test_{name}": reason for reason, names in EXPECTED_FAILURES.items() for name in names.split()}
BY_ANOTHER_LIBM = {"test_pow", "test_ufuncs", "test_unary_ufunc_overrides"}  # these ask for NumPy's last bit


def case(name):
    marks = [pytest.mark.xfail(reason=REASONS[name], strict=IS_KNOWN)] if name in REASONS else []
    return pytest.param(name, marks=marks, id=name.removeprefix("test_"))


def types_for(name, device):
    if not is_emulated(device):
        return TYPES
    return [np.int32, np.float32, np.float64] if name == "test_mu" else [np.float64]


@pytest.mark.parametrize("name", [case(name) for name in NAMES])
def test_as_a_csr_array(device, name):
    nearly = {
        "assert_array_equal": functools.partial(np.testing.assert_allclose, rtol=1e-14)
    }  # 8**(1+3j) magnifies an error
    replaced = nearly if device == "cuda" and name in BY_ANOTHER_LIBM else {}
    with suite_on(device, types_for(name, device), **replaced) as tests:
        try:
            getattr(tests, name)()
        except UnsupportedError as error:
            if IS_KNOWN or name in REASONS:
                raise
            pytest.skip(str(error))


@pytest.mark.parametrize("name", [name for name in NAMES if REASONS.get(name) == ROWS_ARE_2D and "fancy" not in name])
def test_with_the_rows_and_columns_of_a_csr_matrix(device, name):
    """Those that failed above for that alone. The others take pairs of indices too, which give a vector."""
    if name == "test_slicing_3":
        skip_if_emulated("thousands of selections", device)
    with suite_on(device, types_for(name, device)) as tests:
        tests.is_array_test, tests.asdense = False, suite.TestCSRMatrix.asdense
        getattr(tests, name)()
