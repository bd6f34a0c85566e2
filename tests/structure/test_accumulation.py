"""Running sums, across the edges of a warp's span."""

import numpy as np
import pytest
from support import assert_same, put

from sparsegpu.runtime.context import open_context
from sparsegpu.runtime.devices import gpu
from sparsegpu.structure import accumulation


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("length", [0, 1, 255, 256, 257, 2049, 10_240, 10_241, 31_007])
def test_a_running_sum_in_place(monkeypatch, length, dtype):
    monkeypatch.setattr(accumulation, "MOST_SPANS", 40)
    counts = np.random.default_rng(length).integers(np.iinfo(dtype).max >> 15, size=length + 1, dtype=dtype)
    with open_context(gpu(0)) as context:
        accumulation.accumulate(context, (own := put(counts, "cuda"))[:-1])
    assert_same(own, np.append(counts[:-1].cumsum(dtype=dtype), counts[-1]))
