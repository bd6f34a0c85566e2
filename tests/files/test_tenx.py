"""The layouts that 10x Genomics documents."""

import numpy as np
import pytest
from files.layouts import put_counts, write_folder
from support import assert_holds

import sparsegpu as sg

COUNTS = np.random.default_rng(0).poisson(0.8, (9, 6)).astype("int32")
FLOATS = COUNTS.astype("float32")
TYPES = ["Gene Expression"] * 2 + ["Antibody Capture"] + ["Gene Expression"] * 2 + ["Antibody Capture"]
GENOMES = ["GRCh38", "GRCh38", "", "mm10", "GRCh38", ""]


@pytest.fixture
def file(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "counts.h5", "w") as file:
        yield file


@pytest.mark.parametrize(
    ("key", "columns"), [(None, [0, 1, 3, 4]), ("Antibody Capture", [2, 5]), ("mm10", [3]), ("all", list(range(6)))]
)
def test_the_new_layout_gives_cells_by_the_features_asked_for(device, file, key, columns):
    put_counts(file, "matrix", COUNTS, feature_type=TYPES, genome=GENOMES)
    assert_holds(sg.load(file.filename, device=device, key=key), FLOATS[:, columns])


def test_a_wrong_key_lists_the_types_and_genomes(file):
    put_counts(file, "matrix", COUNTS, feature_type=TYPES, genome=GENOMES)
    with pytest.raises(ValueError, match="counts.h5: .*'Antibody Capture', 'Gene Expression', 'GRCh38', 'mm10', 'all'"):
        sg.load(file.filename, device="cpu", key="X")


@pytest.mark.parametrize("features", [{}, {"feature_type": ["Peaks"] * 6, "genome": ["GRCh38"] * 6}])
def test_features_of_one_type_are_all_kept_and_counts_can_stay_exact(file, features):
    put_counts(file, "matrix", large := COUNTS * (2**24 + 1), **features)
    assert_holds(sg.load(file.filename, dtype="int32", device="cpu"), large)


def test_several_types_with_no_genes_need_a_key(file):
    put_counts(file, "matrix", COUNTS, feature_type=["Peaks", "Custom"] * 3)
    with pytest.raises(ValueError, match="several types of feature, and no genes, so key must be one of 'Custom'"):
        sg.load(file.filename, device="cpu")


def test_the_old_layout_has_a_group_for_each_genome(device, file):
    put_counts(file, "hg19", COUNTS)
    assert_holds(sg.load(file.filename, device=device), FLOATS)
    put_counts(file, "mm10", COUNTS[:, :4])
    assert_holds(sg.load(file.filename, device=device, key="mm10"), FLOATS[:, :4])
    for key in None, "hg38":
        with pytest.raises(ValueError, match="counts.h5: .*'hg19', 'mm10'$"):
            sg.load(file.filename, device=device, key=key)


def test_another_programs_file_is_refused_with_what_it_holds(file):
    file["weights"], file["model/bias"] = np.eye(2), [1]
    with pytest.raises(ValueError, match="counts.h5: it is not from 10x Genomics or AnnData: it holds model, weights"):
        sg.load(file.filename, device="cpu")


@pytest.mark.parametrize("packing", ["", ".gz"])
def test_a_folder_old_or_new(device, tmp_path, packing):
    assert_holds(sg.load(write_folder(tmp_path / "hg19", COUNTS, None, packing), device=device), FLOATS)
    folder = write_folder(tmp_path / "filtered", COUNTS, TYPES, packing)
    assert_holds(sg.load(f"{folder}/", device=device), FLOATS[:, [0, 1, 3, 4]])
    assert_holds(sg.load(folder, dtype="int32", device=device, key="Antibody Capture"), COUNTS[:, [2, 5]])
    assert sg.load(folder / f"matrix.mtx{packing}", device=device).shape == (6, 9)


def test_a_table_of_features_as_windows_and_r_save_it(tmp_path):
    folder = write_folder(tmp_path / "filtered", COUNTS, TYPES, "")
    types = ["GENE\xa0EXPRESSION ", *TYPES[1:]]
    (folder / "features.tsv").write_text("".join(f'"a"\t"b"\t"{it}"\r\n' for it in types) + "\r\n", "utf-8-sig")
    assert_holds(sg.load(folder, device="cpu"), FLOATS[:, [0, 1, 3, 4]])


@pytest.mark.parametrize(("text", "cause"), [("", "it lists no feature"), ("a,b,Gene Expression\n", "Line 1: .*tabs")])
def test_a_table_whose_types_cannot_be_told_is_refused_unless_all_are_wanted(tmp_path, text, cause):
    folder = write_folder(tmp_path / "filtered", COUNTS, TYPES, "")
    (folder / "features.tsv").write_text(text * 6)
    with pytest.raises(ValueError, match=f"features.tsv: {cause}"):
        sg.load(folder, device="cpu")
    assert_holds(sg.load(folder, device="cpu", key="all"), FLOATS)


def test_a_folder_that_is_incomplete_is_refused(tmp_path):
    folder = write_folder(tmp_path / "filtered", COUNTS, TYPES[:5])
    with pytest.raises(ValueError, match="filtered: it describes 5 features, but its matrix has 6"):
        sg.load(folder, device="cpu")
    (matrix := folder / "matrix.mtx.gz").write_bytes(matrix.read_bytes()[:-9])
    with pytest.raises(ValueError, match="^can't read [^:]*matrix.mtx.gz: Compressed file ended"):
        sg.load(folder, device="cpu")
    with pytest.raises(ValueError, match="it is a folder, but not a Zarr store, and has no matrix.mtx"):
        sg.load(tmp_path, device="cpu")
