"""Dense operations: sparsegpu beside a plain device copy, CuPy and PyTorch."""

import argparse
import csv
from collections.abc import Iterator

import cupy
import torch
from timing import device_us

import sparsegpu

Rows = Iterator[tuple[str, dict[str, float]]]
view = cupy.from_dlpack

MATRICES = [(2048, 12288), (256, 65536), (65536, 128), (1223, 1583), (16384, 16384), (10007, 9973)]
AWKWARD = [
    ((256, 3, 224, 224), (0, 2, 3, 1)),
    ((256, 224, 224, 3), (0, 3, 1, 2)),
    ((64, 1024, 16, 64), (0, 2, 1, 3)),
    ((20_000_000, 2), (1, 0)),
    ((2,) * 24, tuple(7 * axis % 24 for axis in range(24))),
]
EINSUMS = [
    ("mhkv->mv", dict(m=196, h=256, k=64, v=64)),
    ("mhkv->hk", dict(m=196, h=256, k=64, v=64)),
    ("mk,kn->mn", dict(m=4096, k=4096, n=4096)),
    ("mk,km->", dict(m=8192, k=8192)),
    ("abc,cab->bca", dict(a=384, b=320, c=400)),
    ("bij,bjk->bik", dict(b=2_000_000, i=3, j=3, k=3)),
    ("mhkn,ukvh->munv", dict(m=96, n=96, u=96, v=64, h=32, k=32)),
    ("bda,dc->abc", dict(a=312, b=312, d=312, c=24)),
    ("dbea,ec->abcd", dict(a=72, b=72, d=72, e=72, c=24)),
    ("dega,gfbc->abcdef", dict(a=24, b=16, c=16, d=24, e=16, f=16, g=24)),
    ("ijk,ja,ka->ia", dict(i=400, j=400, k=400, a=32)),
]
MEMORY_BOUND = [
    ("ab->a", dict(a=1 << 22, b=16)),
    ("ab->b", dict(a=20_000_001, b=3)),
    ("ab->b", dict(a=8191, b=8193)),
    ("mk,m->k", dict(m=8192, k=8192)),
    ("ij,ij->i", dict(i=1 << 18, j=128)),
    ("ij,ij->ij", dict(i=8191, j=8193)),
    ("i,j->ij", dict(i=8192, j=8192)),
    ("bij,bjk->bik", dict(b=1 << 18, i=8, j=8, k=8)),
    ("bij,bjk->bik", dict(b=1 << 16, i=16, j=16, k=16)),
    ("bij,bkj->bik", dict(b=1 << 14, i=4, j=1024, k=4)),
    ("mk,kn->mn", dict(m=1 << 22, k=3, n=3)),
    ("mk,kn->mn", dict(m=1 << 20, k=64, n=8)),
    ("km,kn->mn", dict(k=1 << 21, m=8, n=8)),
]


def _transpose(shape: tuple[int, ...], axes: tuple[int, ...], dtype: torch.dtype) -> dict[str, float]:
    x = torch.empty(shape, dtype=dtype, device="cuda").random_(251)
    same = torch.empty_like(x)
    out = same.view(x.permute(axes).shape)
    x_, out_ = view(x), view(out)
    times = {
        "baseline": device_us(lambda: same.copy_(x)),
        "cupy": device_us(lambda: cupy.copyto(out_, x_.transpose(axes))),
        "torch": device_us(lambda: out.copy_(x.permute(axes))),
    }
    out.fill_(255)
    times["plain"] = device_us(lambda: sparsegpu.transpose(x_, axes, out=out_))
    if not torch.equal(out, x.permute(axes)):
        raise AssertionError(f"wrong transpose of {shape} by {axes}")
    return times


def transposes(options: argparse.Namespace) -> Rows:
    """Matrices of 1, 2, 4 and 8-byte elements. The baseline is a plain copy of the same bytes."""
    for shape in MATRICES:
        for dtype in (torch.uint8, torch.float16, torch.float32, torch.float64):
            yield f"{shape} {dtype.itemsize}B", _transpose(shape, (1, 0), dtype)


def permutations(options: argparse.Namespace) -> Rows:
    """Float32 tensors: the cases in the --permutations file, then some with tiny axes."""
    lines = options.permutations.read_text("utf-8-sig").splitlines() if options.permutations else []
    cases = [[tuple(map(int, row[key].split())) for key in ("shape", "axes")] for row in csv.DictReader(lines)]
    for shape, axes in cases + AWKWARD:
        yield f"{shape[:6]} by {axes[:6]}", _transpose(shape, axes, torch.float32)


def einsums(options: argparse.Namespace) -> Rows:
    """Float32 reductions and contractions, each to a C-order result."""
    return _einsums(EINSUMS)


def memory_bound(options: argparse.Namespace) -> Rows:
    """More of them, with a short axis or none to reuse an element along."""
    return _einsums(MEMORY_BOUND)


def _einsums(cases: list[tuple[str, dict[str, int]]]) -> Rows:
    for subscripts, extent in cases:
        terms = subscripts.partition("->")[0].split(",")
        operands = [torch.rand([extent[label] for label in term], device="cuda") for term in terms]
        views = list(map(view, operands))
        exact = torch.einsum(subscripts, *(operand.double() for operand in operands))
        result = torch.from_dlpack(sparsegpu.einsum(subscripts, *views))
        if not (result.is_contiguous() and ((result - exact).abs() <= 2e-5 * exact).all()):
            raise AssertionError(f"wrong result or layout for {subscripts}")
        yield (
            f"{subscripts} {tuple(extent.values())}",
            {
                "cupy": device_us(lambda: cupy.ascontiguousarray(cupy.einsum(subscripts, *views, optimize=True))),
                "torch": device_us(lambda: torch.einsum(subscripts, *operands).contiguous()),
                "plain": device_us(lambda: sparsegpu.einsum(subscripts, *views)),
            },
        )
