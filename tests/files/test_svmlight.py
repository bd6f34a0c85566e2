"""svmlight's text, as scikit-learn and people write it."""

import bz2
import gzip
import lzma

import numpy as np
import pytest
from support import assert_holds

import sparsegpu as sg

datasets = pytest.importorskip("sklearn.datasets")
DENSE = np.array([[0.5, 0, 2], [0, 0, 0], [0, -1e-300, 0], [0, 3, 4]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zero_based": False, "comment": "a note"},
        {"query_id": [1, 1, 2, 2]},
        {"multilabel": True, "y": [[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1]]},
    ],
)
@pytest.mark.parametrize(
    ("name", "opener"),
    [("a.svm", open), ("A.LIBSVM.BZ2", bz2.open), ("a.svmlight.gz", gzip.open), ("a.svm.xz", lzma.open)],
)
def test_a_file_that_scikit_learn_wrote(device, tmp_path, options, name, opener):
    with opener(tmp_path / name, "wb") as file:
        datasets.dump_svmlight_file(DENSE, f=file, **{"y": [1, -1, 0.5, 2]} | options)
    assert_holds(sg.load(tmp_path / name, device=device), DENSE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_as_any_system_saves_it(tmp_path, encoding, newline):
    (tmp_path / "a.svm").write_text("# Größe\n+1 1:2\t3:1e1 # a note\n\n-1 qid:4  2:.5", encoding, newline=newline)
    assert_holds(sg.load(tmp_path / "a.svm", device="cpu"), [[2, 0, 10], [0, 0.5, 0]])


def test_an_empty_first_column_is_kept_if_the_file_or_the_key_says_so(tmp_path):
    path, dense = str(tmp_path / "a.svm"), DENSE * [0, 1, 1]
    datasets.dump_svmlight_file(dense, np.ones(4), path, comment="with a comment, it names its base")
    assert_holds(sg.load(path, device="cpu"), dense)
    datasets.dump_svmlight_file(dense, np.ones(4), path)
    assert_holds(sg.load(path, device="cpu"), dense[:, 1:])
    assert_holds(sg.load(path, device="cpu", key="zero-based"), dense)


@pytest.mark.parametrize(
    ("content", "key", "cause"),
    [
        ("", None, "it is not an svmlight file"),
        ("1,2,3\n4,5,6\n", None, "it is not an svmlight file"),
        ("<html>\n", None, "Line 1: expected a label"),
        ("1 1:1\n1 2:", None, "Line 2: .*'1 2:'"),
        ("1 1:1\n\n1 2:1,5\n", None, "Line 3"),
        ("1 3:1 2:1\n", None, "Line 1: .*sorted and unique"),
        ("1 0:1\n", "one-based", "its indices are said to be one-based, but one of them is 0"),
        ("1 0:1\n", "X", ".*its keys are 'zero-based', 'one-based'"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, content, key, cause):
    (tmp_path / "a.svm").write_text(content)
    with pytest.raises(ValueError, match=f"can't read .*a.svm: {cause}"):
        sg.load(tmp_path / "a.svm", device="cpu", key=key)
