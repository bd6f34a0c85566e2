import concurrent.futures
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from support import assert_product, assert_same, host, matrix_on, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.product.kernels.resident import resident
from sparsegpu.product.tuning import tuned
from sparsegpu.runtime import nvidia
from sparsegpu.structure.ordering import communities

S = with_row_lengths([0, 900, 300, 20] * 300, 1000)  # large and dense enough for most formats to enter
B = random_dense((1000, 32))


@pytest.fixture
def races(monkeypatch):
    """The widths at which races are run."""
    widths, race = [], tuned.race
    monkeypatch.setattr(tuned, "race", lambda problem, values: widths.append(problem.width) or race(problem, values))
    return widths


def test_a_tuned_matrix_works_wherever_a_plain_one_does(device, algorithm):
    fast, x = sg.CSRArray(S, device=device).tuned(), random_dense((2, 5, 1200))
    assert isinstance(fast, sg.CSRArray) and fast.tuned() is fast and fast.T.T is fast and "tuned" in repr(fast)
    out = put(np.empty((1200, 32), "float32", "F"), device)
    assert_product(sg.csrmm2(fast, put(B, device), out, algorithm=algorithm), S, B)
    assert_product(sg.matmul(x, fast, algorithm=algorithm), x, S.toarray())
    assert_product(fast.T.tuned() @ torch.tensor(x[0].T, device=device), S.T, x[0].T)
    assert_same(fast.toarray(), S.toarray())


def test_integer_and_empty_products(device):
    (matrix, a), b = matrix_on(device, 9, 7, "int32"), random_dense((7, 3), "int32")
    assert_same(matrix.tuned() @ put(b, device), a @ b)
    assert_same(matrix.tuned() @ put(b[:, :0], device), a @ b[:, :0])
    assert_same(sg.CSRArray(np.zeros((2, 7)), device=device).tuned() @ put(b, device), np.zeros((2, 3)))


def test_it_is_a_frozen_copy(device):
    matrix = sg.CSRArray(S, device=device)
    fast = matrix.tuned()
    matrix.data *= 0
    fast.data[:] = 0
    with pytest.raises(ValueError, match="tuned matrix, which is frozen"):
        fast.data *= 2
    thawed = fast.copy()
    thawed.data *= 2
    assert_product(fast @ put(B, device), S, B)
    assert_product(thawed @ put(B, device), 2 * S, B)


def test_with_data_repacks_without_tuning_again(device, races):
    fast, x = sg.CSRArray(S, device=device).tuned(), random_dense((32, 1200))
    fast @ B, x @ fast
    values = put(2 * S.data, device)
    doubled, turned = fast.with_data(values), fast.T.with_data(3 * fast.T.data)
    values *= 0
    assert_product(doubled @ B, 2 * S, B)
    assert_product(x @ doubled, x, 2 * S)
    assert_product(turned @ x.T, (3 * S).T, x.T)
    assert_product(fast @ B, S, B)
    assert len(races) == (2 if device == "cuda" else 0)


def test_it_stays_tuned_through_a_pickle(device):
    copy = pickle.loads(pickle.dumps(sg.CSRArray(S, device=device).tuned()))
    assert "tuned" in repr(copy) and "tuned" in repr(copy.to("cpu"))
    assert_product(copy @ B, S, B)


@pytest.mark.gpu
def test_one_race_serves_a_range_of_widths_and_outlasts_clear_cache(races):
    fast = sg.CSRArray(S).tuned()
    first = fast @ B
    fast.clear_cache()
    assert_same(fast @ B, first)
    assert_product(fast @ B[:, :20], S, B[:, :20])
    assert_product(fast @ B[:, :8], S, B[:, :8])
    assert races == [32, 8]


@pytest.mark.gpu
def test_threads_share_one_race(cupy, races):
    fast = sg.CSRArray(S).tuned()

    def work(_):
        with cupy.cuda.Stream(non_blocking=True):
            return host(fast @ cupy.asarray(B)).tobytes()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(work, range(16)))) == 1
    assert races == [32]


@pytest.mark.gpu
def test_explain_lists_the_candidates_with_their_times_and_memory():
    text = sg.explain(sg.CSRArray(S).tuned(), B)
    assert all(words in text for words in ("won a race at width 32", " us ", " MB ", "gather", "resident"))


@pytest.mark.gpu
def test_the_losers_are_freed(cupy):
    fast, b, pool = sg.CSRArray(S).tuned(), cupy.asarray(B), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        fast @ b
    (race,) = fast._storage.choices.races.values()
    (size,) = (entry.size for entry in race.entries if entry.name == str(race.winner))
    assert pool.used_bytes() <= size + 200_000
    del fast
    assert pool.used_bytes() == 0


@pytest.mark.gpu
def test_a_candidate_that_does_not_fit_is_skipped(cupy, monkeypatch):
    monkeypatch.setattr(resident, "lay_out", lambda *_: cupy.empty(1 << 50, "uint8"))
    fast = sg.CSRArray(S).tuned()
    assert_product(fast @ B, S, B)
    lines = [line for line in sg.explain(fast, B).splitlines() if "resident" in line]
    assert lines and all("skipped" in line and "not enough memory" in line for line in lines)


@pytest.mark.gpu
def test_a_candidate_that_its_library_refuses_is_skipped(monkeypatch):
    def refuse(*_):
        raise nvidia.cublas.cuBLASError(15)

    monkeypatch.setattr(nvidia.cublas, "gemm_ex_64", refuse)
    fast = sg.CSRArray(S).tuned()
    assert_product(fast @ B, S, B)
    (line,) = (line for line in sg.explain(fast, B).splitlines() if "cuBLAS" in line)
    assert "skipped" in line and "NOT_SUPPORTED" in line


@pytest.mark.gpu
def test_with_no_room_to_race_the_gather_is_used(cupy):
    fast, b, pool = sg.CSRArray(S).tuned(), cupy.asarray(B), cupy.cuda.MemoryPool()
    pool.set_limit(size=1 << 20)
    with cupy.cuda.using_allocator(pool.malloc):
        assert_product(fast @ b, S, B)
    assert "not enough memory" in sg.explain(fast, b)


@pytest.mark.gpu
def test_hidden_communities_are_found_and_used(monkeypatch):
    rng, nodes = np.random.default_rng(0), 40_000
    names, sources = rng.permutation(nodes), (nodes * rng.random(600_000) ** 2).astype(int) * 7919 % nodes
    targets = sources // 400 * 400 + rng.integers(0, 400, len(sources))
    s = scipy.sparse.coo_array((random_dense(len(sources)), (names[sources], names[targets])), shape=(nodes, nodes))
    s, b = (s + s.T).tocsr(), random_dense((nodes, 32))
    fast = sg.CSRArray(s).tuned()
    found = np.argsort(names)[host(communities.community_order(fast._pattern()))] // 400
    assert np.count_nonzero(np.diff(found)) < 300  # of 99 at best, and 39,600 by chance
    assert all(name in sg.explain(fast, b) for name in ("renumbered", "by community"))
    assert_product(fast @ b, s, b)
