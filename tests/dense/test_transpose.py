"""`transpose`: every bit kept, on any layout, with scalars and casts on the way."""

import math

import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from support import BFLOAT16, EXACT, FLOATING, assert_same, host, precise, put, random_dense
from tensors import E4M3, E5M2, Placed, as_tensor, assert_close, bits_of, random_bits, random_shape

import sparsegpu as sg
from sparsegpu.dense.elementwise.shifted import LEAST_BYTES

MATRICES = [(2048, 12288), (768, 1024), (256, 65536), (65536, 128), (256, 256), (120, 2080), (8, 8), (1223, 1583)]
SIZES = ["uint8", "float16", "float32", "float64", "complex128"]

pytestmark = pytest.mark.usefixtures("dense_device")


def assert_bits(result, expected):
    assert np.array_equal(bits_of(result), bits_of(expected))


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float16"), BFLOAT16, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("shape", [*MATRICES, (1, 541), (1987, 1)], ids=str)
def test_a_matrix_keeps_every_bit(device, shape, dtype):
    values = random_bits(shape, dtype)
    x = as_tensor(values, device)
    result = sg.transpose(x)
    assert (result.dtype, result.device, result.is_contiguous()) == (x.dtype, x.device, True)
    assert_bits(result, values.T)


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize("seed", range(24))
def test_any_permutation_between_any_layouts(device, seed, dtype):
    rng = np.random.default_rng([seed, np.dtype(dtype).itemsize])
    values = random_bits(random_shape(rng, 1 + seed % 6, 150_000), dtype)
    axes = rng.permutation(values.ndim)
    out = Placed(np.zeros(values.transpose(axes).shape, dtype), device, rng)
    assert sg.transpose(Placed(values, device, rng).array, axes, out.array) is out.array
    assert_bits(out.values(), values.transpose(axes))


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 3, 100, 112), (0, 2, 3, 1)),
        ((4, 100, 112, 3), (0, 3, 1, 2)),
        ((200, 170, 3), (1, 0, 2)),
        ((200, 170, 4), (1, 0, 2)),
        ((9000, 3, 5), (0, 2, 1)),
        ((60_000, 2), (1, 0)),
        ((2,) * 18, tuple(7 * axis % 18 for axis in range(18))),
        ((2,) * 18, tuple(range(18))[::-1]),
        ((3, 301, 259), (0, 2, 1)),
        ((258, 2, 516), (2, 1, 0)),
        ((1,) * 30 + (5, 7), tuple(range(32))[::-1]),
    ],
    ids=lambda it: str(it[:4]),
)
def test_tiny_axes_and_odd_rows(device, shape, axes, dtype):
    values = random_bits(shape, dtype)
    assert_bits(sg.transpose(put(values, device), axes), values.transpose(axes))


@pytest.mark.parametrize("dtype", SIZES[:4])
@pytest.mark.parametrize(("batch", "skip"), [(1, 0), (1, 1), (1, 2), (2, 3), (30, 4)])
def test_large_matrices_whose_rows_start_at_any_address(device, batch, skip, dtype):
    side = math.isqrt(LEAST_BYTES // batch // np.dtype(dtype).itemsize)
    values = random_bits((batch, side + 1 + skip, side + 2 * skip), dtype)
    expected = np.zeros((batch, side + 2 + skip, side + 9 + skip), dtype)
    out, window = put(expected, device), np.s_[:, 1:-1, skip : side + 1 + 2 * skip]
    rows = np.s_[:, :: (-1) ** skip, skip:]
    expected[window] = values[rows].transpose(0, 2, 1)
    sg.transpose(put(values, device)[rows], (0, 2, 1), out[window])
    assert_bits(out, expected)


@given(shape=st.lists(st.integers(0, 5), max_size=5), dtype=st.sampled_from(SIZES), data=st.data())
def test_small_and_empty_arrays_match_numpy(device, shape, dtype, data):
    values, axes = random_dense(shape, dtype), data.draw(st.none() | st.permutations(range(-len(shape), 0)))
    x = put(values, device)
    result = sg.transpose(x, axes)
    assert result is not x and result.flags.c_contiguous
    assert_same(result, np.transpose(values, axes))


def test_a_broadcast_source_is_read_in_place(device):
    values = random_dense((300, 1, 8))
    x = put(values, device)
    stretched = np.broadcast_to(x, (300, 64, 8))
    for axes in (2, 1, 0), (0, 2, 1), (1, 0, 2):
        assert_same(sg.transpose(stretched, axes), np.broadcast_to(values, (300, 64, 8)).transpose(axes))


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
@pytest.mark.parametrize("shape", [(5, 7), (320, 264), (301, 259)], ids=str)
def test_alpha_and_beta(device, shape, dtype):
    values, old = random_dense(shape, dtype), random_dense(shape[::-1], dtype, seed=2)
    alpha = 1.5 - 2j if dtype.kind == "c" else 1.5
    result = sg.transpose(put(values, device), out=put(old, device), alpha=alpha, beta=-0.25)
    expected = alpha * precise(values).T - 0.25 * precise(old)
    assert_close(result, expected, abs(alpha * precise(values).T) + abs(precise(old)))


@pytest.mark.parametrize("dtype", EXACT[1:], ids=str)
def test_integers_wrap(device, dtype):
    values, old = random_dense((5, 7), dtype), random_dense((7, 5), dtype, seed=2)
    assert_same(sg.transpose(put(values, device), out=put(old, device), alpha=3, beta=5), 3 * values.T + 5 * old)


def test_a_zero_scalar_hides_its_operand(device):
    finite, poisoned = random_dense((5, 7)), np.full((7, 5), np.nan, "float32")
    assert_same(sg.transpose(put(finite, device), out=put(poisoned, device), alpha=2), 2 * finite.T)
    assert_same(sg.transpose(put(poisoned, device), out=put(finite, device), alpha=0, beta=2), 2 * finite)


def test_denormals_survive_a_scalar(device):
    values = np.full((3, 4), 1e-42, "float32")
    assert_bits(sg.transpose(put(values, device), alpha=2), 2 * values.T)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("f4", "f2"),
        ("f2", "f8"),
        ("f4", BFLOAT16),
        ("u1", "f4"),
        ("f4", "c16"),
        ("i8", "i1"),
        ("f4", "i2"),
        ("f4", "?"),
    ],
    ids=str,
)
def test_a_cast_on_the_way(device, source, target):
    values = random_dense((320, 264), source)
    assert_same(sg.transpose(put(values, device), dtype=target), values.T.astype(target))


def test_a_scalar_applies_before_the_cast(device):
    pixels = random_dense((5, 7), "uint8")
    assert_same(sg.transpose(put(pixels, device), alpha=1 / 256, dtype="float32"), pixels.T / np.float32(256))


@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
@pytest.mark.parametrize("float8", [E4M3, E5M2], ids=str)
def test_a_cast_to_float8_rounds_to_even_and_saturates(device, source, float8):
    halves = np.arange(1 << 16, dtype="u2").view("float16").reshape(256, 256)  # every tie, and both sides of it
    with np.errstate(all="ignore"):
        values = halves.astype("float32")
        values = np.concatenate([values, *(np.nextafter(values, np.float32(end)) for end in (0, np.inf))]).astype(
            source
        )
        largest = float(ml_dtypes.finfo(float8).max)
        expected = np.clip(values.astype("float64"), -largest, largest).T.astype(float8)
    result = bits_of(sg.transpose(as_tensor(values, device), dtype=getattr(torch, float8.name)))[..., 0].view(float8)
    assert_same(result.astype("float32"), expected.astype("float32"))


@pytest.mark.parametrize("float8", [E4M3, E5M2], ids=str)
def test_float8_widens_exactly_and_takes_a_scalar(device, float8):
    values = np.arange(256, dtype="u1").view(float8).reshape(8, 32)
    assert_same(sg.transpose(as_tensor(values, device), dtype="float32", alpha=2), 2 * values.T.astype("float32"))
    assert_bits(sg.transpose(values), values.T)


@pytest.mark.parametrize("side", [6, 300])
def test_the_output_may_be_the_input(device, side):
    values = random_dense((side, side))
    x = put(values, device)
    assert_same(sg.transpose(x, out=x, beta=1), values.T + values)
    assert_same(sg.transpose(x, (0, 1), out=x, alpha=2), 2 * (values.T + values))


def test_a_row_goes_into_a_column_that_crosses_it(device):
    x = put(np.arange(16).reshape(4, 4), device)
    assert_same(sg.transpose(x[1], np.array(0), out=x[:, 2]), np.arange(4, 8))


def test_host_and_device_arrays_mix(device):
    values, old = random_dense((5, 7)), random_dense((7, 10), seed=2)
    out = old.copy()
    sg.transpose(put(values, device), out=out[:, ::2], beta=2)
    old[:, ::2] = values.T + 2 * old[:, ::2]
    assert_same(out, old)
    assert_same(sg.transpose(values.astype(">f4")[::-1], out=put(old[:, :5], device)), values[::-1].T)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"axes": (0, 1)}, ValueError, "axes lists 2 axes, but x has 3 dimensions"),
        ({"axes": (0, 1, 3)}, IndexError, "axes has the axis 3, but x has 3"),
        ({"axes": (0, 1, -2)}, ValueError, "axes repeats an axis"),
        ({"axes": (0, 1, 2.0)}, TypeError, "axes must hold integers"),
        (
            {"out": np.zeros((2, 3, 4), "f4")},
            ValueError,
            r"out has the shape \(2, 3, 4\), but the result has \(4, 3, 2",
        ),
        ({"out": np.zeros((4, 3, 2), "i4")}, TypeError, "out has the type int32"),
        (
            {"out": np.zeros((4, 3, 2), "f4"), "dtype": "f2"},
            TypeError,
            "out has the type float32, but dtype is float16",
        ),
        ({"out": np.broadcast_to(np.float32(0), (4, 3, 2))}, ValueError, "out must be a writable array"),
        ({"beta": 2}, ValueError, "no out for it to scale"),
        ({"alpha": 1j}, TypeError, "alpha is 1j"),
        ({"dtype": "U3"}, TypeError, "dtype has the type"),
        ({"x": np.zeros(3, "c8"), "dtype": "f4"}, TypeError, "discard the imaginary part"),
        ({"x": torch.zeros(3, requires_grad=True)}, ValueError, "x requires a gradient"),
    ],
)
def test_bad_input_is_named(device, arguments, error, words):
    with pytest.raises(error, match=words):
        sg.transpose(**{"x": put(np.zeros((2, 3, 4), "float32"), device)} | arguments)


def test_only_transposes_take_float8(device):
    values = np.zeros((3, 3), E4M3)
    for call in sg.CSRArray, lambda x: sg.CSRArray(np.eye(3)) @ x, lambda x: sg.einsum("ij->ji", x):
        with pytest.raises(TypeError, match="has the type float8_e4m3fn"):
            call(values)
    assert host(sg.transpose(values, dtype="float16")).dtype == "float16"


@pytest.mark.parametrize("dtype", SIZES[:4])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    "shape",
    [
        (3, 9000, 3),
        (2, 7, 7001),
        (29, 65, 65),
        (9001, 3, 5),
        (1, 12_004, 6),
        (5, 12, 1300),
        (701, 10, 12),
        (2, 999, 37),
    ],
    ids=str,
)
def test_matrices_with_a_short_side(device, shape, offset, dtype):
    size, turned = math.prod(shape), (shape[0], shape[2], shape[1])
    values, frame = random_bits((size + offset,), np.dtype(dtype)), random_bits((size + 8,), np.dtype(dtype))
    written = put(frame, device)
    sg.transpose(put(values, device)[offset:].reshape(shape), (0, 2, 1), written[4 : size + 4].reshape(turned))
    frame[4 : size + 4] = values[offset:].reshape(shape).mT.ravel()
    assert_bits(written, frame)


@pytest.mark.parametrize("dtype", SIZES[:3])
@pytest.mark.parametrize("where", [np.s_[::-1], np.s_[::2], np.s_[:, 4:-4], np.s_[..., :3]], ids=str)
def test_parts_of_matrices_with_a_short_side(device, where, dtype):
    values = random_bits((6, 6000, 5), np.dtype(dtype))
    assert_bits(sg.transpose(put(values, device)[where], (0, 2, 1)), values[where].mT)
    written = put(values, device)
    sg.transpose(put(values[where].mT.copy()[::-1], device), (0, 2, 1), written[where])
    values[where] = values[where][::-1].copy()
    assert_bits(written, values)


@pytest.mark.parametrize("source", ["float16", "float32", "float64", "int16"])
def test_float16_results_at_odd_addresses_keep_their_low_bytes(dense_device, source):
    x, buffer = random_dense((17, 5), source), put(np.zeros(171, "u1"), dense_device)
    memory = (buffer, 1) if dense_device == "cpu" else (buffer.data + 1,)
    out = type(buffer)((5, 17), "float16", *memory)
    sg.transpose(put(x, dense_device), out=out, alpha=0.5)
    assert_same(host(buffer)[1:].copy().view("float16").reshape(5, 17), (0.5 * x.T).astype("float16"))
