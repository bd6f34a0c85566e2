"""What SciPy has for its many formats and for changes in place. Here it has nothing to do, or says what to use."""

from collections.abc import Callable
from typing import Any, NoReturn

from sparsegpu.matrix.methods.operands import UnsupportedError
from sparsegpu.matrix.mixins.base import Mixin

_FROM_SCIPY = "work on SciPy's copy, from get()"


def check_format(format: Any) -> None:
    if format not in (None, "csr"):
        raise ValueError(f"format must be 'csr', the only one that a CSRArray has, not {format!r}; {_FROM_SCIPY}")


def _refusing(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(self: Any, *_: Any, **__: Any) -> NoReturn:
        """Left out. The error says what to use."""
        raise UnsupportedError(f"a CSRArray has no {what}; {advice}, or {_FROM_SCIPY}")

    return refuse


class Housekeeping(Mixin):
    __setitem__ = _refusing("item assignment", "write to its data, or add a matrix of the changes")
    setdiag = _refusing("setdiag", "use A + sparsegpu.diags_array(values - A.diagonal())")
    resize = _refusing("resize", "slice it, or pad it with sparsegpu.block_diag")
    tocsc = _refusing("other format", "use it as it is, since it keeps its own transpose")
    tocoo = _refusing("other format", "use nonzero() and data")
    tobsr = todia = todok = tolil = _refusing("other format", "use it as it is")

    @property
    def format(self) -> str:
        return "csr"

    def tocsr(self, copy: bool = False) -> Any:
        """A matrix whose `data` can be written: itself, unless it is a transposed view or `copy` is true."""
        storage, transposed = self._oriented
        return self._wrapped(storage.copied(transposed)) if copy or transposed else self

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        check_format(format)
        return self.tocsr(copy)

    @property
    def has_canonical_format(self) -> bool:
        """Always true. Assigning to it changes nothing."""
        return True

    @has_canonical_format.setter
    def has_canonical_format(self, value: bool) -> None:
        pass

    has_sorted_indices = has_canonical_format

    def sum_duplicates(self) -> None:
        """There is nothing to do, since a matrix is always canonical."""

    sort_indices = sum_duplicates
