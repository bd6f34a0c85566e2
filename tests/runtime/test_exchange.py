"""Arrays that are known only by DLPack or the CUDA array interface."""

import weakref

import numpy as np
import pytest
import torch
from exchanged import DLPack, Interface
from support import BFLOAT16, assert_product, assert_same, host, matrix_on, put, random_dense, stall

import sparsegpu as sg


class OldDLPack(DLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.fixture(params=[DLPack, OldDLPack, Interface])
def wrap(request, device):
    if (request.param, device) == (Interface, "cpu"):
        pytest.skip("is for GPU arrays")
    return request.param


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_every_call_reads_one_and_gives_cupy_or_numpy(device, dense_device, wrap, dtype):
    (matrix, a), b = matrix_on(device, 7, 7, dtype), random_dense((7, 10), dtype)[::-1, ::2]
    native = put(random_dense((7, 10), dtype), device)[::-1, ::2]
    assert type(matrix @ wrap(native)) is type(native)
    assert_product(matrix @ wrap(native), a, b)
    assert_product(wrap(native.T) @ matrix, b.T, a)
    assert_product(sg.StreamedCSR(a, device=device) @ wrap(native), a, b)
    assert_product(sg.einsum("ji,jk", wrap(native), wrap(native)), b.T, b)
    assert_same(sg.transpose(wrap(native)), b.T)
    assert_same(sg.CSRArray(wrap(native), device=device).toarray(), b)
    assert_same(matrix @ wrap(native[:, :0]), b[:, :0])
    assert_same(matrix[wrap(put(np.array([3, 1]), device))].toarray(), a[[3, 1]])
    assert_same(matrix[wrap(put(np.array(3), device))].toarray(), a[[3]])
    np.testing.assert_allclose(host(sg.sddmm(matrix, wrap(native), wrap(native.T)).data), (b @ b.T)[a != 0], atol=1e-5)


def test_it_is_shared_and_written_unless_it_cannot_say_that_it_may_be(device, wrap):
    matrix, values = sg.CSRArray(np.eye(2), device=device), put(np.ones(2), device)
    other, out = matrix.with_data(wrap(values)), wrap(put(np.zeros(2), device))
    values *= 3
    if wrap is OldDLPack:
        with pytest.raises(ValueError, match="out must be a writable array"):
            sg.matmul(other, np.ones(2), out)
    else:
        assert sg.matmul(other, np.ones(2), out) is out and out.array.tolist() == [3, 3]


def test_bfloat16_and_bool_cross_by_dlpack(device):
    matrix = sg.CSRArray(np.eye(2, dtype=bool), device=device)
    assert_same(matrix @ DLPack(torch.tensor([1.5, -2], device=device).bfloat16()), np.array([1.5, -2], BFLOAT16))
    assert_same(matrix @ DLPack(torch.tensor([True, False], device=device)), [True, False])


def test_a_host_array_goes_to_the_matrix_and_is_let_go(device):
    alive = weakref.ref(b := np.ones(2))
    assert_same(sg.CSRArray(np.eye(2), device=device) @ DLPack(b), [1.0, 1])
    del b
    assert alive() is None


def test_what_cannot_be_read_or_written_is_named(device):
    matrix, frozen = sg.CSRArray(np.eye(2), device=device), np.broadcast_to(np.ones(2), 2)
    with pytest.raises(ValueError, match="out must be a writable array, but it is read-only"):
        sg.matmul(matrix, DLPack(frozen), DLPack(frozen))
    with pytest.raises(TypeError, match="b can't be read through DLPack"):
        sg.matmul(matrix, DLPack(np.array(["a", "b"])))
    (elsewhere := DLPack(frozen)).__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(ValueError, match="b must be on the CPU or a CUDA device"):
        sg.matmul(matrix, elsewhere)


@pytest.mark.gpu
def test_a_bad_interface_is_named(cupy):
    matrix, b, on_host = sg.CSRArray(np.eye(2)), cupy.ones(2), np.ones(2)
    with pytest.raises(ValueError, match="out must be a writable array, but it is read-only"):
        sg.matmul(matrix, b, Interface(b, data=(b.data.ptr, True)))
    with pytest.raises(TypeError, match="b has a mask"):
        sg.matmul(matrix, Interface(b, mask=b))
    with pytest.raises(ValueError, match="b must point to GPU memory"):
        sg.matmul(matrix, Interface(b, data=(on_host.ctypes.data, False)))


@pytest.mark.gpu
def test_an_interfaces_stream_is_followed_both_ways_with_no_wait(cupy):
    matrix, side, main = sg.CSRArray(2 * np.eye(9)), *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    b, out, ones = cupy.zeros(9), cupy.zeros(9), cupy.ones(9)
    sg.matmul(matrix, b, out)
    cupy.cuda.Device().synchronize()
    with side:
        stall(side)
        b[...] = ones
        operand, target = Interface(b, stream=side.ptr), Interface(out, stream=side.ptr)
    with main:
        result = matrix @ operand
        stall(main)
        sg.matmul(matrix, operand, target)
        assert not main.done
    assert out.get(side).tolist() == result.get(main).tolist() == [2] * 9


@pytest.mark.gpu
def test_a_dlpack_operand_follows_its_producer_and_outlives_its_reader(cupy):
    matrix, side, main = (
        sg.CSRArray(2 * np.eye(9, dtype="f4")),
        torch.cuda.Stream(),
        cupy.cuda.Stream(non_blocking=True),
    )
    matrix @ cupy.ones(9, "f4")
    with side, main:
        b = torch.zeros(9, device="cuda").fill_(0)
        stall(side)
        b.fill_(1)
        stall(main), stall(main)
        result = matrix @ DLPack(b)
        assert not main.done
        del b
        squatters = [torch.zeros(9, device="cuda") for _ in range(99)]
        assert result.tolist() == [2] * 9 and len(squatters) == 99


@pytest.mark.gpu
def test_a_product_with_one_is_captured(cupy):
    matrix, b, out = sg.CSRArray(2 * np.eye(9)), cupy.ones(9), cupy.zeros(9)
    matrix @ b
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        sg.matmul(matrix, DLPack(b), DLPack(out))
        stream.end_capture().launch()
        assert out.tolist() == [2] * 9
