"""Cuts a matrix into bands of consecutive rows, by bisection of its `indptr`."""

import bisect
import itertools
from typing import Any, NamedTuple

_ROWS_TO_AN_ENTRY = 1024  # in balancing, rows count only where entries don't decide


class Band(NamedTuple):
    rows: slice
    entries: slice

    @property
    def height(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def offsets(self) -> slice:
        """Its part of `indptr`."""
        return slice(self.rows.start, self.rows.stop + 1)

    @property
    def nnz(self) -> int:
        return int(self.entries.stop - self.entries.start)


def band_of(indptr: Any, first: int, end: int) -> Band:
    return Band(slice(first, end), slice(int(indptr[first]), int(indptr[end])))


def limited_bands(indptr: Any, limit: int, entry_cost: int = 1, row_cost: int = 0) -> list[Band]:
    """As few as keep each band's cost within the limit. A row that costs more is a band by itself."""

    def cost(row: int) -> int:
        return int(indptr[row]) * entry_cost + row * row_cost

    cuts, places = [0], range(len(indptr))
    while cuts[-1] < places[-1]:
        beyond = bisect.bisect_right(places, cost(cuts[-1]) + limit, cuts[-1], key=cost)
        cuts.append(max(beyond - 1, cuts[-1] + 1))
    return _between(cuts, indptr)


def balanced_bands(indptr: Any, count: int) -> list[Band]:
    """`count` bands with about equal entries, or one for each row if there are fewer."""

    def cost(row: int) -> int:
        return int(indptr[row]) * _ROWS_TO_AN_ENTRY + row

    cuts, rows = [0], len(indptr) - 1
    for left in range(min(count, rows), 0, -1):
        goal = cost(cuts[-1]) + (cost(rows) - cost(cuts[-1])) // left
        cut = bisect.bisect_left(range(rows), goal, cuts[-1] + 1, key=cost)
        if goal - cost(cut - 1) < cost(cut) - goal:
            cut -= 1
        cuts.append(min(max(cut, cuts[-1] + 1), rows - left + 1))
    return _between(cuts, indptr)


def _between(cuts: list[int], indptr: Any) -> list[Band]:
    """A matrix with no rows is one empty band."""
    pairs = list(itertools.pairwise(cuts)) or [(0, 0)]
    return [band_of(indptr, first, end) for first, end in pairs]
