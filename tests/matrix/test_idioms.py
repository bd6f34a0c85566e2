"""Lines as analysis programs write them, each run on SciPy's matrices and then on ours.

`sp` is `scipy.sparse` or `sparsegpu`, and `xp` is NumPy, or CuPy for a matrix on a GPU. X holds counts of 12 cells by
7 genes, F the same as floats, and G is a weighted graph on the 12 cells.
"""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.sparse.linalg
from everyday import assert_like
from support import host

import sparsegpu as sg
import sparsegpu.linalg

SINGLE_CELL = """
X.sum(axis=1)
np.ravel(F.sum(axis=0))
(X > 0).sum(axis=0)
X[X.sum(axis=1) >= 8]
X[:, (X > 0).sum(axis=0) >= 5]
F[(F > 0).sum(axis=1) > 2][:, F.mean(axis=0) > 1]
X[:, genes.str.startswith("MT-")].sum(axis=1) / (X.sum(axis=1) + 1)
X[:, genes.get_indexer(["b", "MT-1"])].toarray()
X[(obs.kind == "T").to_numpy()].mean(axis=0)
X[obs.kind.isin(["B", "NK"]).values]
X[obs.query("depth > 4").index]
X[obs.sort_values("depth").index, :]
X[((obs.kind == "T") & (obs.depth > 2)).values, 1:4]
sp.diags_array(1e4 / (X.sum(axis=1) + 1)) @ X
F.multiply(1e4 / (F.sum(axis=1)[:, None] + 1)).tocsr()
F / (F.sum(axis=1)[:, np.newaxis] + 1)
X.multiply(obs.depth.to_numpy()[:, None])
np.log1p(F)
F.log1p() / np.log(2)
np.expm1(F / 4)
X.astype(np.float32).sqrt()
Y = F.copy(); Y.data = np.log1p(Y.data); Y
Y = F.copy(); np.log1p(Y.data, out=Y.data); Y
Y = F.copy(); Y.data[Y.data < 3] = 0; Y.eliminate_zeros(); Y
Y = F.copy(); Y.data[:] = 1; Y
Y = F.copy(); Y.data /= (F.sum(axis=0) + 1)[Y.indices]; Y
F.power(2).mean(axis=0) - F.mean(axis=0) ** 2
F.multiply(F).sum(axis=0)
F.minimum(3)
F.max(axis=0).toarray().ravel()
X.max(axis=1).todense()
X.argmax(axis=1)
X.max()
X.count_nonzero(axis=0)
np.diff(X.indptr).astype(int)
X.nnz / np.prod(X.shape)
groups @ X
(groups @ F).toarray() / groups.sum(axis=1)[:, None]
sp.vstack([X[obs.kind.to_numpy() == kind] for kind in ("T", "B")])
sp.hstack([X[:, :2], X[:, -2:]], format="csr")
make(frame)
F.toarray() - F.mean(axis=0)
F - F.mean(axis=0)
(F != F.astype(int)).nnz == 0
X[:, 3].toarray().ravel()
X[5].toarray().flatten()
X.T.tocsr()[2:4]
"""
LEARNING = """
F @ sp.diags_array(xp.asarray(np.log(12 / (1 + host((X > 0).sum(axis=0))))))
F.multiply(1 / np.sqrt(F.multiply(F).sum(axis=1) + 1)[:, None])
sp.diags_array(1 / (sp.linalg.norm(F, axis=1) + 1)) @ F
F / (abs(F).max(axis=0).toarray() + 1)
(F @ F.T).toarray()
F.dot(F[[3]].T).toarray().ravel()
(F.T @ F + 0.5 * sp.eye_array(7)).toarray()
F.T.dot(weights)
weights @ F
F.T @ sp.diags_array(weights) @ F
F.T.multiply(weights) @ F
(X > 0).astype(int).T @ (X > 0).astype(int)
X.sign()
X.astype(bool).astype(np.float64)
F.multiply(F > 2)
sp.hstack([np.ones((12, 1)), F]).tocsr()
sp.vstack((F, F[:3]), dtype=np.float32)
F[np.random.default_rng(0).permutation(12)[:8]]
F[np.array([0, 0, 5, 11], np.uint8), :]
[F[at : at + 5] for at in range(0, F.shape[0], 5)]
[row.nnz for row in X]
[X[[at]].indices.astype(int) for at in (0, 4)]
X.data[int(X.indptr[3]) : int(X.indptr[4])]
make((np.ones(12), (np.arange(12), obs.kind.astype("category").cat.codes)))
make((obs.depth, (obs.index, obs.depth % 3)), shape=(12, 3), dtype=float)
make(([1, 1, 1, 1], [0, 1, 0, 2], [0, 3, 4]), dtype=int)
make((3, 4), dtype=np.int8)
make([[1, 0, 2], [0, 0, 3]])
F[np.arange(12), np.arange(12) % 7]
F[F.nonzero()]
F[F > 2]
F[2, 3]
np.sum(F, axis=1), np.mean(F, axis=0), np.max(F), np.abs(-F).sum()
np.sqrt(F.power(2).sum())
sp.linalg.norm(F - F * 0.5, "fro") / sp.linalg.norm(F)
F / F.sum()
F * F.max()
sum([F, 2 * F, F / 2])
Y = F.copy(); Y *= 2; Y /= 4; Y += F; Y -= F * 3; Y
Y = np.ones((12, 7)); Y += F; Y -= 2 * F; Y
Y = np.ones((2, 12)); Y @= G; Y
F @ frame.T
F.multiply(frame)
F.reshape((-1, 14))
F.reshape(1, -1, order="F")
round(F / 3, 1)
"""
GRAPHS = """
G + G.T
(G + G.T) / 2
G.maximum(G.T)
G.minimum(G.transpose())
G + G.T - G.multiply(G.T)
G + G.T.multiply(G.T > G) - G.multiply(G.T > G)
(G != G.T).nnz
abs(G - G.T).max() < 1e-10
G + sp.eye_array(G.shape[0], format="csr")
G - sp.diags_array(G.diagonal())
sp.diags_array(G.sum(axis=1), format="csr") - G
D = sp.diags_array((G.sum(axis=1) + 1) ** -0.5); sp.eye_array(12) - D @ G @ D
B = (G + G.T > 0).astype(int); (B @ B @ B).trace()
L = sp.tril((G + G.T).sign(), k=-1); (L @ L).multiply(L).sum()
sp.triu(G, 1).nonzero()
B = G.astype(bool); B + B @ B
B = G > 0; (B @ B) > B
x = xp.full(12, 1 / 12); 0.85 * (x @ G) + 0.15 / 12
G[[1, 4, 7]][:, [1, 4, 7]]
G[np.ix_([7, 1, 4], [7, 1, 4])]
keep = np.arange(12) % 3 > 0; G[np.ix_(keep, keep)]
order = np.argsort(-obs.depth.to_numpy()); G[order[:, None], order]
G[(0, 1), :]
G[(0, 1),]
groups @ G @ groups.T
(G**2).sum(axis=0)
G.power(-1.0)
sp.block_array([[None, F], [F.T, None]])
sp.block_diag([G, G[:3, :3]])
T = sp.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(4, 4)); sp.kron(sp.eye_array(4), T, "csr") + sp.kron(T, T)
sp.random_array((6, 5), density=0.4, rng=3)
G.conj().T.real
G.asformat("csr").astype("float64", copy=False).size
G.sort_indices(); G.sum_duplicates(); G.has_canonical_format and G.format == "csr"
scipy.sparse.linalg.cg(G @ G.T + sp.eye_array(12), weights, rtol=1e-14)[0].round(6)
"""
IDIOMS = (SINGLE_CELL + LEARNING + GRAPHS).replace("\n\n", "\n").strip().splitlines()


def run(idiom, sp, make, xp):
    rng = np.random.default_rng(0)
    counts, edges = (rng.integers(1, 6, shape) * (rng.random(shape) < 0.4) for shape in [(12, 7), (12, 12)])
    counts[4] = 0
    obs = pd.DataFrame({"kind": ["T", "B", "NK"] * 4, "depth": rng.permutation(12)})
    names = {"X": make(counts), "F": make(counts * 1.0), "G": make(edges / 4), "weights": np.arange(1, 13) / 8}
    names |= {"groups": make(pd.get_dummies(obs.kind, dtype=float).to_numpy().T), "obs": obs}
    names |= {"genes": pd.Index(["MT-1", "MT-2", *"abcde"]), "frame": pd.DataFrame(counts / 2)}
    names |= {"sp": sp, "make": make, "xp": xp, "np": np, "scipy": scipy, "host": host}
    *statements, last = idiom.split("; ")
    exec("\n".join(statements), names)
    return eval(last, names)


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_gives_what_it_gives_in_scipy(dense_device, idiom):
    with warnings.catch_warnings(action="ignore"):
        expected = run(idiom, scipy.sparse, scipy.sparse.csr_array, np)
    found = run(idiom, sg, sg.CSRArray, np if dense_device == "cpu" else pytest.importorskip("cupy"))
    if not isinstance(expected, list | tuple):
        found, expected = [found], [expected]
    for own, theirs in zip(found, expected, strict=True):
        assert_like(own, theirs, dense_device, 16)
