"""Cases of the formats that hold named arrays. In a dictionary of members, `node@name` is an attribute."""

import io
import json
import warnings
import zipfile

import h5py
import numpy as np
import scipy.sparse
import zarr

from fuzz_cases import reference
from fuzz_cases.reference import from_dense
from fuzz_cases.text import feature_types

_VALUES = ["float32", "float32", "float64", "int32", "uint8", "bool", "complex64"]
_ARRAYS = {"coo": ("data", "row", "col"), "dia": ("data", "offsets")}


def _arrays(case, dense, form, prefix=""):
    blocks = {"blocksize": [2 - extent % 2 for extent in dense.shape]} if form == "bsr" else {}
    with warnings.catch_warnings(action="ignore"):
        matrix = getattr(scipy.sparse, f"{form}_array")(dense, **blocks)
    index, keys = case.pick(["int32", "int64"]), _ARRAYS.get(form, ("data", "indices", "indptr"))
    return {prefix + key: getattr(matrix, key).astype(dense.dtype if key == "data" else index) for key in keys}


def _damaged(case, members):
    """Gives the shapes that some of them are to claim, whatever they hold."""
    claims = {}
    for _ in case.turns():
        arrays = [key for key in members if "@" not in key and np.ndim(members[key])]
        if arrays and case.chance(0.15):
            shape = list(np.shape(members[key := case.pick(arrays)]))
            shape[axis] = min(abs(case.wrong_number(shape[axis := case.pick(range(len(shape)))])), 2**62)
            claims[key] = tuple(shape)
            if key.endswith("data") and case.chance(0.3):
                claims[key.removesuffix("data") + "indices"] = claims[key][:1]
            case.damage.append(f"sizes claimed: {claims}")
        elif members:
            case.damage_members(members)
    return claims


def npz(case):
    form, dense = case.pick(["csr", "csr", "csc", "coo", "bsr", "dia"]), case.dense(case.pick(_VALUES))
    members = _arrays(case, dense, form) | {"format": np.array(form, "S"), "shape": np.array(dense.shape)}
    if form == "coo" and case.chance(0.5):
        members["coords"] = np.array([members.pop("row"), members.pop("col")])
    if form == "csr" and dense.dtype == "float32" and case.chance(0.3):
        members["sparsegpu_dtype"] = np.array("float16")
    claims = _damaged(case, members)
    case.path, case.original = case.folder / f"{form}.npz", from_dense(dense)
    packing = case.pick([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    with zipfile.ZipFile(case.path, "w") as archive:
        for key, array in members.items():
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": claims.get(key, array.shape)}
            np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
            archive.writestr(zipfile.ZipInfo(f"{key}.npy"), start.getvalue() + array.tobytes(), packing)
    case.damage_file(case.path)
    case.reference = lambda: reference.npz(case.path)


def _annotated_members(case):
    form, dense = case.pick(["csr", "csr", "csc", "dense"]), case.dense(case.pick(_VALUES))
    case.key, case.is_streamed = case.pick([None, None, "layers/counts"]), case.chance(0.4)
    case.original, node = from_dense(dense), case.key or "X"
    if form == "dense":
        return {node: dense}
    attributes = {"encoding-type": f"{form}_matrix", "shape": dense.shape}
    if case.chance(0.15):
        attributes = {"h5sparse_format": form, "h5sparse_shape": dense.shape}
    return _arrays(case, dense, form, f"{node}/") | {f"{node}@{key}": it for key, it in attributes.items()}


def _write_hdf5(case, name, members, read):
    claims, case.path, case.strains_hdf5 = _damaged(case, members), case.folder / name, case.stage == "bytes"
    options = case.pick([{}, {}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}])
    with h5py.File(case.path, "w", libver=case.pick(["earliest", "earliest", "latest"])) as file:
        for key, value in members.items():
            node, _, attribute = key.partition("@")
            if attribute:
                is_text = isinstance(value, np.ndarray) and value.dtype.kind == "U"
                file.require_group(node).attrs[attribute] = value.astype("S") if is_text else value
            elif value.ndim and (options or key in claims):
                layout = {"chunks": (case.pick([3, 64]),) * value.ndim, "maxshape": (None,) * value.ndim}
                dataset = file.create_dataset(key, data=value, **layout, **options)
                if len(claims.get(key, ())) == value.ndim and np.prod(claims[key], dtype=float) < 2**50:
                    dataset.resize(claims[key])
            elif case.stage == "content" and case.chance(0.02):
                file[key] = case.pick([h5py.Empty("f4"), h5py.SoftLink("/lost"), file.create_group(None)])
                case.damage.append(f"{key} is no array")
            else:
                file[key] = value
    case.damage_file(case.path)

    def opened():
        with h5py.File(case.path) as file:
            return read(file)

    case.reference = opened


def h5ad(case):
    _write_hdf5(case, "a.h5ad", _annotated_members(case), lambda file: reference.annotated(file[case.key or "X"]))


def tenx_file(case):
    counts, group = case.dense("int32"), case.pick(["matrix", "matrix", "GRCh38"])
    members = _arrays(case, counts, "csr", f"{group}/") | {f"{group}/shape": np.array(counts.shape[::-1])}
    types = feature_types(case, counts.shape[1]) if group == "matrix" and case.chance(0.8) else []
    if types:
        members["matrix/features/feature_type"] = np.array(types, "S")
        members["matrix/features/genome"] = np.array(["GRCh38"] * len(types), "S")
    case.original = reference.features_of(from_dense(counts), types, case.key)
    _write_hdf5(case, "counts.h5", members, lambda file: reference.tenx_group(file[group], case.key))


def zarr_store(case):
    members, version, case.path = _annotated_members(case), case.pick([2, 3]), case.folder / "a.zarr"
    claims, root = _damaged(case, members), zarr.open_group(case.path, mode="w", zarr_format=version)
    packing = case.pick([{}, {}, {"compressors": None}, {"compressors": zarr.codecs.BloscCodec()}][: version + 1])
    for key, value in members.items():
        node, _, attribute = key.partition("@")
        if attribute:
            value = np.asarray(value)
            root.require_group(node).attrs[attribute] = (
                value.astype(str) if value.dtype.kind in "Sc" else value
            ).tolist()
            continue
        chunks = tuple(max(-(-extent // case.pick([1, 3])), 1) for extent in value.shape)
        shards = {"shards": tuple(2 * it for it in chunks)} if version == 3 and chunks and case.chance(0.2) else {}
        with warnings.catch_warnings(action="ignore"):
            root.create_array(key, data=value.view(value.dtype.str), chunks=chunks, **packing, **shards)
        if key in claims:
            metadata = case.path / key / {2: ".zarray", 3: "zarr.json"}[version]
            metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"shape": claims[key]}))
    case.reference = lambda: reference.annotated(zarr.open_group(case.path, mode="r")[case.key or "X"])
    if case.stage == "bytes":
        _damage_store(case, is_sparse=len(members) > 1)


def _damage_store(case, is_sparse):
    file = case.pick(sorted(path for path in case.path.rglob("*") if path.is_file()))
    is_chunk, before = file.name[0].isdigit(), file.stat().st_size
    if case.chance(0.3):
        file.unlink()
        case.damage.append(f"{file.relative_to(case.path)} lost")
        case.needs_warning = is_sparse
    elif not is_chunk and case.chance(0.5):
        case.damage.append(str(file.relative_to(case.path)))
        file.write_text(case.damaged_text(file.read_text()))
    else:
        case.damage_file(file)
        if is_chunk and file.stat().st_size < before:  # Zarr itself may read past its end
            case.reference = lambda: case.original
