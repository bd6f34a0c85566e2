import numpy as np
import pytest
from support import assert_same, matrix_on, put

import sparsegpu as sg
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import gpu

CASES = [
    (lambda A, B, C: sg.csrmm2(A, B[:6], C), ValueError, r"B_gpu has 6 rows, but op\(A_gpu\) has 7 columns"),
    (lambda A, B, C: sg.csrmm2(A, B, C, transB=True), ValueError, r"op\(B_gpu\) has 3 rows"),
    (lambda A, B, C: sg.csrmmB(B, A, C), ValueError, r"A_gpu has 3 columns, but op\(B_gpu\) has 5 rows"),
    (lambda A, B, C: sg.csrmm2(A, B, C.T), ValueError, r"C_gpu has the shape \(3, 5\), but the result has \(5, 3\)"),
    (lambda A, B, C: sg.csrmm2(A, B, None), TypeError, "C_gpu must be a dense array"),
    (lambda A, B, C: sg.csrmm2(A, B[None], C), ValueError, "B_gpu must be a matrix"),
    (lambda A, B, C: sg.csrmm2(B, A, C), TypeError, "A_gpu must be a CSRArray"),
    (lambda A, B, C: sg.csrmmB(A, B, C), TypeError, "A_gpu must be a dense"),
    (lambda A, B, C: sg.csrmm2(A, B, C, "N"), TypeError, "transA must be True or False"),
    (lambda A, B, C: sg.csrmm2(A, B, C, 0, 0.0), TypeError, "transB must be True or False"),
    (lambda A, B, C: sg.csrmm2(A, B, C, 2), ValueError, "transA must be True or False"),
    (lambda A, B, C: sg.csrmm2(A, B, C, alpha="2"), TypeError, "alpha must be a number"),
    (lambda A, B, C: sg.csrmm2(A, B, C, beta=np.ones(2)), TypeError, "beta must be a number"),
    (lambda A, B, C: sg.csrmm2(A, B, C, algorithm="fast"), ValueError, "algorithm must be"),
    (lambda A, B, C: sg.matmul(A, B.astype("c8"), C), TypeError, "out has the type float32, .* complex64"),
    (lambda A, B, C: sg.matmul(A, B, np.broadcast_to(C[0], (5, 3))), ValueError, "out .*(read-only|overlaps itself)"),
    (lambda A, B, C: sg.matmul(A, B, np.ones((5, 3)).tolist()), ValueError, "out must be a writable array"),
    (lambda A, B, C: sg.matmul(A, B, beta=1), ValueError, "there is no out"),
    (lambda A, B, C: sg.matmul(A, B, order="K"), ValueError, "order must be 'C' or 'F'"),
    (lambda A, B, C: sg.matmul(A, B, C, reduce="product"), ValueError, "reduce must be"),
    (lambda A, B, C: sg.matmul(A.astype(int), B.astype(int), algorithm="cusparse"), TypeError, "floating type"),
    (lambda A, B, C: sg.matmul(B, B), TypeError, "exactly one of a and b"),
    (lambda A, B, C: A @ np.array(2.0), ValueError, "at least 1 dimension"),
    (lambda A, B, C: A @ np.array(["x"] * 7), TypeError, "the right operand has the type"),
    (lambda A, B, C: A @ np.ma.masked_all(7), TypeError, "masked array"),
    (lambda A, B, C: A.with_data(B), ValueError, "values has the shape"),
    (lambda A, B, C: A.to("gpu"), ValueError, "device must be 'cuda', 'cuda:N' or 'cpu'"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input_is_named_before_anything_is_written(device, call, error, message):
    ones = np.ones((5, 3), "float32")
    out = put(ones, device)
    with pytest.raises(error, match=message):
        call(matrix_on(device, 5, 7)[0], put(np.ones((7, 3), "float32"), device), out)
    assert_same(out, ones)


@pytest.mark.gpu
def test_a_gpu_operand_with_a_cpu_matrix_is_refused():
    with pytest.raises(ValueError, match="is on cuda:0, but the sparse matrix is on cpu"):
        matrix_on("cpu", 5, 7)[0] @ put(np.ones(7), "cuda")


@pytest.mark.gpu
def test_a_gpu_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="the last GPU is"):
        sg.CSRArray(np.eye(2), device="cuda:999")


@pytest.mark.gpu
def test_a_cusparse_failure_carries_its_message():
    from sparsegpu.runtime import nvidia

    with (
        pytest.raises(RuntimeError, match="cuSPARSE failed: .*invalid value"),
        LaunchContext(gpu(0)) as context,
        nvidia.handle(nvidia.cusparse, context.device, context.stream),
    ):
        nvidia.cusparse.create_dn_mat(-1, 1, 1, 0, 0, 1)


@pytest.mark.gpu
def test_two_gpus(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    matrix = sg.CSRArray(np.eye(2), device="cuda:1")
    with cupy.cuda.Device(1):
        beside = cupy.ones(2)
    with pytest.raises(ValueError, match="is on cuda:0, but the sparse matrix is on cuda:1"):
        matrix @ cupy.ones(2)
    result = beside @ matrix
    assert (result.device.id, cupy.cuda.Device().id) == (1, 0)
    assert_same(result, np.ones(2))
