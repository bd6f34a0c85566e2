"""Lays dense tensors out in awkward ways, and checks contractions against NumPy in higher precision."""

import math

import ml_dtypes
import numpy as np
import torch
from support import host, precise, put

from sparsegpu.runtime.arrays.views import Layout, c_strides

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
_FILLER = 0xFF  # a NaN in every floating type


def as_tensor(array, device):
    """For the types that CuPy lacks."""
    bits = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device)


def bits_of(array):
    if isinstance(array, torch.Tensor):
        array = array.view(getattr(torch, f"int{8 * array.element_size()}"))
    array = host(array)
    return np.frombuffer(array.tobytes(), "u1").reshape(*array.shape, array.itemsize)


def random_bits(shape, dtype, seed=0):
    """Any pattern at all, signalling NaNs and denormals included."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape).copy()


def random_shape(rng, rank, size):
    """Of about `size` elements, with tiny, odd and round extents."""
    shape = rng.choice([1, 2, 3, 4, 5, 8, 16, 24, 33, 64], rank).tolist()
    while math.prod(shape) > size:
        shape[np.argmax(shape)] //= 2
    shape[rng.integers(rank)] *= size // math.prod(shape)
    return tuple(shape)


def layout(shape, dtype, order="C", alignment=0):
    """With an extent of 0 for each axis that it lacks."""
    strides = c_strides(tuple(extent or 1 for extent in (shape if order == "C" else shape[::-1])), dtype.itemsize)
    strides = strides if order == "C" else strides[::-1]
    return Layout(dtype, tuple(extent and stride for extent, stride in zip(shape, strides, strict=True)), alignment)


class Placed:
    """Values inside a larger buffer: permuted, and now and then padded, stepped, reversed or misaligned.

    With `is_forward` they are neither reversed nor off their type's alignment, as in a tensor.
    """

    def __init__(self, values, device, rng, awkward=0.15, is_forward=False):
        size, strides = values.itemsize, [0] * values.ndim
        step = size
        for axis in rng.permutation(values.ndim):
            step *= 2 if rng.random() < awkward / 2 else 1
            strides[axis] = -step if rng.random() < awkward / 2 and not is_forward else step
            step *= max(values.shape[axis], 1) + (rng.random() < awkward)
        offset = 64 + (size if rng.random() < awkward else 1 if rng.random() < awkward and not is_forward else 0)
        offset -= sum(min(stride, 0) * max(extent - 1, 0) for stride, extent in zip(strides, values.shape, strict=True))
        self._layout = values.shape, values.dtype, offset, tuple(map(int, strides))
        self.buffer = put(self._filled(np.full(step + 160, _FILLER, "u1"), values), device)
        self.array, self.offset = self._view(self.buffer), int(offset)

    def _view(self, buffer):
        shape, dtype, offset, strides = self._layout
        if isinstance(buffer, np.ndarray):
            return np.ndarray.__new__(type(buffer), shape, dtype, buffer, offset, strides)
        return type(buffer)(shape, dtype, buffer.data + int(offset), strides)

    def _filled(self, buffer, values):
        self._view(buffer)[...] = values
        return buffer

    def values(self):
        """Also checks that nothing around them was written."""
        buffer = host(self.buffer).copy()
        found = self._view(buffer).copy()
        blank = np.full(found.itemsize, _FILLER, "u1").view(found.dtype).reshape(())
        assert (self._filled(buffer, blank) == _FILLER).all(), "memory outside the array was written"
        return found


def assert_close(result, expected, magnitude, share=None):
    """Each element may be off by a rounding to its type, and a small share of its terms' magnitudes."""
    result = host(result)
    limits = ml_dtypes.finfo(result.dtype)
    share = share or (1e-14 if limits.eps < 1e-10 else 2e-6)
    bound = share * magnitude + float(limits.eps) * (abs(expected) + float(limits.tiny))
    assert result.shape == np.shape(expected)
    wrong = ~(abs(precise(result) - expected) <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, the first at {np.argwhere(wrong)[0]}"


def assert_einsum(result, subscripts, *operands):
    result = host(result)
    if result.dtype.kind in "biu":
        np.testing.assert_array_equal(result, np.einsum(subscripts, *operands), strict=True)
        return
    wide = [precise(operand) for operand in operands]
    assert_close(result, *(np.einsum(subscripts, *them, optimize=True) for them in (wide, map(abs, wide))))
