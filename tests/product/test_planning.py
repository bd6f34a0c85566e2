"""The choices that are made on the host, checked with NumPy alone."""

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given
from support import with_row_lengths

import sparsegpu as sg
from sparsegpu.product.copies import why_pack, why_stage
from sparsegpu.product.kernels.gather.settings import MOST_STEPS, GatherProblem, choose_shape, choose_tiers
from sparsegpu.product.kernels.product_types import widest_load
from sparsegpu.runtime.arrays.views import View
from sparsegpu.runtime.context import open_context
from sparsegpu.runtime.devices import Hardware, gpu, resolve
from sparsegpu.runtime.dtypes import FLOAT32
from sparsegpu.runtime.jit.kernels import BLOCK, WARP
from sparsegpu.structure.ordering import row_order
from sparsegpu.structure.row_lengths import FIRST_BUCKET, LENGTH_BUCKETS, RowLengths
from sparsegpu.structure.validation import validate

LARGE, SMALL = Hardware("large", 90, 132, 2048, 50 << 20, 227 << 10), Hardware("small", 75, 40, 1024, 4 << 20, 64 << 10)


def measured(lengths):
    buckets = [max(FIRST_BUCKET, int(np.ceil(np.log2(max(length, 1))))) for length in lengths]
    return RowLengths(len(lengths), sum(lengths), max(lengths), tuple(np.bincount(buckets, minlength=LENGTH_BUCKETS)))


def plan(lengths, width, card=LARGE, operand_bytes=4, sum_bytes=4):
    vector = np.gcd(width, min(16 // operand_bytes, 32 // sum_bytes))
    problem = GatherProblem(measured(lengths), 100_000, width, int(vector), operand_bytes, sum_bytes, card)
    shape = choose_shape(problem)
    return shape, choose_tiers(problem, shape)


@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=40))
def test_validation_counts_the_rows_of_each_length_bucket(device, lengths):
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    indices, indptr = np.concatenate([np.arange(n) for n in lengths]), np.cumsum([0, *lengths])
    with open_context(resolve(device)) as context:
        found = validate(context, xp.asarray(indices), xp.asarray(indptr), (len(lengths), 70))()
    assert found == (True, measured(lengths))


@given(
    lengths=st.lists(st.integers(0, 30).flatmap(lambda bits: st.integers(0, 1 << bits)), min_size=1, max_size=60),
    width=st.integers(1, 600),
    card=st.sampled_from([LARGE, SMALL]),
    sizes=st.sampled_from([(1, 1), (1, 4), (1, 16), (2, 4), (4, 4), (4, 8), (8, 8), (16, 16)]),
)
def test_every_row_gets_a_team_that_the_kernel_can_run_and_that_bounds_its_steps(lengths, width, card, sizes):
    shape, tiers = plan(lengths, width, card, *sizes)
    teams = np.repeat([tier.team for tier in tiers], [tier.rows for tier in tiers])
    assert len(teams) == len(lengths) and len(tiers) < LENGTH_BUCKETS and (np.diff(teams) <= 0).all()
    assert WARP % shape.column_lanes == 0 and not (teams & (teams - 1)).any() and teams.min() >= shape.column_lanes
    steps = np.array(sorted(lengths, reverse=True)) * shape.column_lanes / teams
    assert steps.max() <= (MOST_STEPS if shape.listed else 2 * MOST_STEPS + 20)
    assert 1 <= shape.resident_blocks <= card.threads_each // BLOCK
    assert BLOCK // WARP * shape.slab * sizes[1] <= 48 << 10  # shared memory


def test_rows_that_are_alike_need_no_list_and_a_few_huge_ones_are_split():
    shape, tiers = plan([27] * 1000, 32)
    assert not shape.listed and len(tiers) == 1 and tiers[0].team <= WARP
    shape, tiers = plan([100_000] + [3] * 1000, 32)
    assert shape.listed and [tier.rows for tier in tiers] == [1, 1000] and tiers[0].team > BLOCK > tiers[1].team


def view(shape, strides, pointer=0):
    return View(pointer, shape, strides, FLOAT32, gpu(0), None)


@pytest.mark.parametrize(
    ("dense", "columns"),
    [
        (view((9, 8), (32, 4)), 4),
        (view((9, 8), (-32, 4), 256), 4),
        (view((9, 8), (40, 4)), 2),
        (view((9, 6), (32, 4)), 2),
        (view((9, 8), (32, 4), 4), 1),
    ],
)
def test_a_load_is_as_wide_as_alignment_and_width_allow(dense, columns):
    assert widest_load(dense.shape[1], 4, 4, dense.pointer, dense.strides[0]) == columns


@pytest.mark.parametrize(
    ("array", "packed", "staged"),
    [
        (view((900, 800), (3200, 4)), False, False),
        (view((900, 20, 40), (3200, 160, 4)), False, False),
        (view((900_000,), (8,)), False, False),
        (view((900, 800), (4, 3600)), True, True),
        (view((9, 8), (4, 36)), True, False),
        (view((9, 2, 4), (16, 144, 4)), True, True),
        (view((9, 8), (32, 4), 2), True, True),
    ],
)
def test_only_layouts_that_need_a_copy_get_one(array, packed, staged):
    assert (bool(why_pack(array)), bool(why_stage(array, overlaps=False))) == (packed, staged)
    assert why_stage(array, overlaps=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fine_entries", [0, 1 << 40])
def test_rows_are_listed_from_the_longest_to_within_a_grade(monkeypatch, fine_entries):
    monkeypatch.setattr(row_order, "FINE_ENTRIES", fine_entries)
    lengths = np.random.default_rng(0).permutation(700)
    storage = sg.CSRArray(with_row_lengths(lengths, 700))._storage
    with storage.context() as context:
        rows = row_order.row_order_of(storage.pattern, context).list.get()[:700, 0]
    grades = 8 if fine_entries else 1 << row_order.FINE_GRADE_BITS
    assert sorted(rows) == list(range(700)) and (np.diff(lengths[rows]) < lengths[rows[1:]] / grades).all()
