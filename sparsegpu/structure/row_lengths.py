"""The statistics from which kernels are chosen."""

from typing import NamedTuple

# Mirrored in row_lengths.cuh. Shorter rows stay together in the first bucket, since they share memory sectors.
LENGTH_BUCKETS = 40
FIRST_BUCKET = 3


def bucket_of(length: int) -> int:
    """Bucket b has the lengths up to 2**b that no lower one has."""
    return max(FIRST_BUCKET, max(length - 1, 0).bit_length())


class RowLengths(NamedTuple):
    rows: int
    nnz: int
    longest: int
    counts: tuple[int, ...]  # rows in each bucket

    @property
    def mean(self) -> float:
        return self.nnz / max(self.rows, 1)

    @property
    def is_irregular(self) -> bool:
        """Rows that are alike need no list, and often come from a mesh, whose own order has locality."""
        return self.longest > 2 * self.mean + 20

    @property
    def needs_a_list(self) -> bool:
        """Whether the longest row is too long for a team that suits the mean."""
        return self.longest > 4 * self.mean + 20


def stacked(parts: list[RowLengths]) -> RowLengths:
    """Of matrices that lie one below another."""
    rows, nnz, longest, counts = zip(*parts, strict=True)
    return RowLengths(sum(rows), sum(nnz), max(longest), tuple(map(sum, zip(*counts, strict=True))))
