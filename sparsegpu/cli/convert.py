"""`sparsegpu convert`."""

from sparsegpu import load, save
from sparsegpu.cli.output import check_output
from sparsegpu.files.saving import writer_of
from sparsegpu.runtime import dtypes


def convert(source: str, output: str, key: str | None, dtype: str | None) -> str:
    """Write a file's matrix in another format, and return a line that describes it. It needs no GPU."""
    writer_of(output)
    check_output(output, source)
    matrix = load(source, dtype=None if dtype is None else dtypes.supported(dtype, "--dtype"), device="cpu", key=key)
    if dtype is not None and matrix.dtype.kind in "iu" and (matrix != load(source, device="cpu", key=key)).nnz:
        raise ValueError(f"--dtype is {dtype}, which can't hold every value of {source}")
    save(output, matrix)
    return f"{output}: shape {matrix.shape}, {matrix.nnz} stored entries of {matrix.dtype}"
