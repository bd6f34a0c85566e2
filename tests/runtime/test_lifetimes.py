"""Memory that a user lent stays alive for the work that reads it, whichever stream it came from."""

import gc
import weakref

import numpy as np
import pytest
import torch
from support import assert_same, run_script, stall

import sparsegpu as sg

N = 1 << 16
MAKERS = {
    "shared": lambda arrays: sg.CSRArray(arrays, (N, N), copy=False),
    "cast": lambda arrays: sg.CSRArray(arrays, (N, N), "float16", copy=False),
    "multiple": lambda arrays: sg.CSRArray(arrays, (N, N), copy=False) * 1,
    "copy": lambda arrays: sg.CSRArray(arrays, (N, N), copy=False).copy(),
    "tuned": lambda arrays: sg.CSRArray(arrays, (N, N), copy=False).tuned(),
    "with_data": lambda arrays: sg.CSRArray(arrays, (N, N)).with_data(arrays[0]),
}
EXPECTED = np.arange(N, dtype="float32")[::-1]


class Torch:
    side, main = staticmethod(torch.cuda.Stream), staticmethod(torch.cuda.default_stream)
    put = staticmethod(lambda array: torch.tensor(array, device="cuda"))
    zeros = staticmethod(lambda size: torch.zeros(size, device="cuda"))


class CuPy:
    def __init__(self):
        cupy = pytest.importorskip("cupy")
        self.side = self.main = lambda: cupy.cuda.Stream(non_blocking=True)
        self.put, self.zeros = cupy.array, lambda size: cupy.zeros(size, "float32")


@pytest.fixture(params=[Torch, CuPy])
def library(request):
    return request.param()


def reversal(library):
    """The arrays of the matrix that turns a vector around."""
    arrays = np.ones(N, "float32"), EXPECTED.astype("int32"), np.arange(N + 1, dtype="int32")
    return tuple(map(library.put, arrays))


def squat(library, stream):
    """Fill all that the pool has free for this stream, in the arrays' sizes."""
    with stream:
        squatters = [library.zeros(size) for size in (N + 1, N) for _ in range(24)]
    stream.synchronize()
    return squatters


@pytest.mark.gpu
@pytest.mark.parametrize("built_there", [True, False])
@pytest.mark.parametrize("maker", MAKERS)
def test_a_dropped_matrix_keeps_arrays_from_another_stream(library, maker, built_there):
    side, main = library.side(), library.main()
    with side:
        arrays = reversal(library)
    squat(library, side)
    with side if built_there else main:
        matrix = MAKERS[maker](arrays)
    with main:
        b = library.put(np.arange(N, dtype="float32"))
        matrix @ b
        stall(main)
        result = matrix @ b
        del matrix, arrays
        squatters = squat(library, side)
        assert_same(result, EXPECTED)
    assert not any(array.any() for array in squatters)


@pytest.mark.gpu
def test_a_dropped_tensor_from_another_stream_is_still_read():
    from sparsegpu.torch import spmm

    matrix, side = sg.CSRArray(reversal(Torch), (N, N)), Torch.side()
    with side:
        b, values = Torch.put(np.arange(N, dtype="float32")), Torch.put(np.ones(N, "float32"))
    squat(Torch, side)
    for doomed in False, True:
        if doomed:
            stall(Torch.main())
        results = matrix @ b, spmm(matrix, b, values=values), sg.transpose(b).flip(0)
    assert b._version == values._version == 0
    b = values = None
    squat(Torch, side)
    for result in results:
        assert_same(result, EXPECTED)


@pytest.mark.gpu
def test_a_tensor_outlives_the_outside_stream_that_read_it():
    script = """
        import cupy, numpy, sparsegpu, torch
        A, b = sparsegpu.CSRArray(numpy.eye(2)), torch.ones(2, device="cuda")
        stream = cupy.cuda.Stream()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            print((A @ b).tolist())
        del A, stream, b
        print(torch.ones(2, device="cuda").tolist())
    """
    assert run_script(script) == "[1.0, 1.0]\n" * 2


@pytest.mark.gpu
def test_dropping_a_borrower_does_not_wait_and_a_later_call_lets_go(cupy):
    matrix, b = sg.CSRArray(reversal(CuPy()), (N, N)), cupy.ones(N, "float32")
    matrix @ b
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        values = b.copy()
        alive = weakref.ref(values)
        stall(stream)
        matrix.with_data(values) @ b
        del values
        assert not stream.done and alive() is not None
        stream.synchronize()
        matrix @ b
        assert alive() is None


@pytest.mark.gpu
def test_what_is_kept_for_dropped_borrowers_is_bounded(cupy, monkeypatch):
    monkeypatch.setattr("sparsegpu.runtime.lifetimes.MOST_DROPPED_BYTES", 3 * 4 * N)
    matrix, b, kept = sg.CSRArray(reversal(CuPy()), (N, N)), cupy.ones(N, "float32"), []
    matrix @ b
    stall(torch.cuda.default_stream())
    for _ in range(8):
        kept.append(weakref.ref(values := b.copy()))
        matrix.with_data(values) @ b
        del values
        assert sum(alive() is not None for alive in kept) <= 3


@pytest.mark.parametrize("which", range(3))
def test_a_shared_tensor_is_not_freed_under_the_matrix(device, which):
    arrays = [
        torch.tensor(it, device=device, dtype=kind)
        for it, kind in [([2], None), ([0], torch.int32), ([0, 1], torch.int32)]
    ]
    matrix = sg.CSRArray(tuple(arrays), (1, 1), device=device, copy=False)
    gc.collect()
    assert (matrix @ np.ones(1, int)).tolist() == [2]
    with pytest.raises((RuntimeError, ValueError), match="not resizable|has been resized"):
        arrays[which].resize_(1 << 20)
        matrix @ np.ones(1, int)


@pytest.mark.gpu
def test_a_method_keeps_the_cached_transpose_that_it_reads_until_it_has_waited():
    """Another thread may drop the cache, and reuse its memory on its own stream."""
    matrix = sg.CSRArray(np.tri(5))
    with matrix._storage.working():
        pattern, values = matrix._storage.entries(True)
        memories = [weakref.ref(it) for it in (pattern, matrix._storage._reordered)]
        del pattern, values
        matrix.clear_cache()
        assert all(it() is not None for it in memories)
    assert all(it() is None for it in memories)
