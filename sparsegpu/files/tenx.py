"""Reads the counts of 10x Genomics as cells by genes. Its files hold genes by cells, and other features besides."""

import csv
import os
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.files import matrix_market
from sparsegpu.files.backed import Backed, length_of, sparse_rows
from sparsegpu.files.building import Parsed
from sparsegpu.files.errors import reading, wrong_key
from sparsegpu.files.opening import text_file
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.dtypes import DType

_GENES, _ALL = "Gene Expression", "all"


class Counts(NamedTuple):
    rows: Backed | Parsed
    dtype: DType  # as stored
    is_kept: Any  # for each feature; None keeps all

    def matrix(self, dtype: DType | None, device: Device) -> CSRArray:
        default = dtypes.FLOAT32 if dtypes.is_exact(self.dtype) else None  # as in Scanpy
        matrix = self.rows.matrix(default if dtype is None else dtype, device)
        return matrix if self.is_kept is None or self.is_kept.all() else matrix[:, self.is_kept]


def _groups_of(root: Any) -> list[str]:
    """Those with counts: `matrix` from Cell Ranger 3 on, and one for each genome before."""
    return [key for key, member in root.items() if hasattr(member, "keys") and {"indptr", "shape"} <= set(member)]


def read_file(root: Any, name: str, key: str | None) -> Counts:
    if not (groups := _groups_of(root)):
        raise ValueError(f"it is not from 10x Genomics or AnnData: it holds {', '.join(root) or 'nothing'}")
    group = root["matrix" if "matrix" in groups else _chosen(key, groups, "genomes")]
    if (rank := length_of(group, "shape")) != 2:
        raise ValueError(f"shape must be two extents, but has {rank} elements")
    rows = sparse_rows(group, name, group["shape"][()][::-1], False)
    if "matrix" not in groups or key == _ALL:
        return Counts(rows, rows.data.dtype, None)
    types, genomes = (_words(group, f"features/{column}", rows.shape[1]) for column in ("feature_type", "genome"))
    return Counts(rows, rows.data.dtype, _kept(key, types, genomes))


def read_folder(name: str, key: str | None) -> Counts:
    files = {own.lower(): os.path.join(name, own) for own in sorted(os.listdir(name))}
    matrix, features = (files.get(own) or files.get(f"{own}.gz") for own in ("matrix.mtx", "features.tsv"))
    if not matrix:
        raise ValueError("it is a folder, but not a Zarr store, and has no matrix.mtx or matrix.mtx.gz")
    types = _listed_types(features) if features and key != _ALL else []
    with reading(matrix):
        rows = matrix_market.read(matrix, transposed=True)
    _check_count(len(types), rows.shape[1])
    values = rows.source[0] if isinstance(rows.source, tuple) else rows.source
    return Counts(rows, values.dtype, None if key == _ALL else _kept(key, types, []))


def _listed_types(name: str) -> list[str]:
    """The third column, which a table of Cell Ranger 2 lacks."""
    with reading(name), text_file(name) as text:
        if not (lines := [cells for cells in csv.reader(text, delimiter="\t") if "".join(cells).strip()]):
            raise ValueError(f"it lists no feature; give key={_ALL!r} to do without it")
        if len(lines[0]) < 3 and _GENES in "".join(lines[0]):
            raise ValueError(f"Line 1: expected an ID, a name and a type between tabs, but found {lines[0]}")
    types = (" ".join(cells[2].split()) for cells in lines if len(cells) > 2)
    return [_GENES if kind.title() == _GENES else kind for kind in types]


def _words(group: Any, key: str, count: int) -> list[str]:
    """One for each feature, or none."""
    if group.get(key) is None or not (length := length_of(group, key)):
        return []
    _check_count(length, count)
    return list(group[key].asstr("utf-8", "replace")[()])


def _check_count(described: int, count: int) -> None:
    if described not in (0, count):
        raise ValueError(f"it describes {described} features, but its matrix has {count}")


def _chosen(key: str | None, keys: list[str], what: str) -> str:
    if key is None and len(keys) > 1:
        raise ValueError(f"it has several {what}, so key must be one of {', '.join(map(repr, keys))}")
    if key is not None and key not in keys:
        raise wrong_key(key, keys)
    return key or keys[0]


def _kept(key: str | None, types: list[str], genomes: list[str]) -> Any:
    """The features that `key` stands for. A file need not list their types or genomes."""
    kinds = np.array(types or _GENES, str)  # with no types, one word stands for all
    masks = {str(kind): kinds == kind for kind in np.unique(kinds)}
    for genome in sorted(set(genomes) - {""}):
        masks[genome] = (np.array(genomes) == genome) & masks.get(_GENES, True)
    if key is None and (_GENES in masks or len(set(types)) < 2):
        return masks.get(_GENES)
    return masks[_chosen(key, [*masks, _ALL], "types of feature, and no genes")]
