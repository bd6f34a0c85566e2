"""Chooses how the gather kernel divides a product among lanes, from row statistics alone."""

from dataclasses import dataclass
from typing import NamedTuple

from sparsegpu.runtime.devices import Hardware
from sparsegpu.runtime.kernels import BLOCK, WARP
from sparsegpu.sparse.row_lengths import RowLengths


@dataclass(frozen=True)
class Problem:
    lengths: RowLengths
    dense_rows: int
    width: int
    itemsize: int  # of the dense operand
    vector: int  # the most columns that one load may take
    hardware: Hardware


@dataclass(frozen=True)
class GatherSettings:
    column_lanes: int  # lanes that share one row of the dense operand
    vector: int  # columns in one load
    loads: int  # loads that a lane makes for one entry
    depth: int  # entries in flight
    listed: bool  # whether rows are taken by octave, not in their own order
    warp_steps: int  # a team grows, up to a warp, until a lane has at most this many entries
    block_steps: int  # and past a warp, until it has at most this many
    prefetch: bool = True
    hint: int = 0
    min_blocks: int = 4

    @property
    def slab(self) -> int:
        return self.column_lanes * self.vector * self.loads

    def team(self, length: float) -> int:
        """Lanes for a row of this length."""
        lanes = self.column_lanes * power_of_two(length / self.warp_steps)
        return lanes if lanes <= WARP else max(WARP, self.column_lanes * power_of_two(length / self.block_steps))


class Tier(NamedTuple):
    rows: int
    team: int  # lanes for each

    @property
    def blocks(self) -> int:
        return -(-self.rows * self.team // BLOCK)


def power_of_two(least: float) -> int:
    """The first power of two that reaches `least`."""
    return 1 << max(int(-(-least // 1)) - 1, 0).bit_length()


def tiers_for(lengths: RowLengths, settings: GatherSettings) -> list[Tier]:
    """From the largest teams to the smallest, so that the longest rows start first."""
    if not settings.listed:
        return [Tier(lengths.rows, settings.team(lengths.mean))]
    rows_by_team: dict[int, int] = {}
    for octave, rows in reversed(list(enumerate(lengths.counts))):
        if rows:
            team = settings.team(1 << octave)
            rows_by_team[team] = rows_by_team.get(team, 0) + rows
    return [Tier(rows, team) for team, rows in rows_by_team.items()]


def choose_settings(problem: Problem) -> GatherSettings:
    lengths, vector = problem.lengths, problem.vector
    lanes = min(WARP, power_of_two(problem.width / vector))
    per_thread = lengths.nnz * problem.width / vector / problem.hardware.threads
    steps = min(256, max(8, power_of_two(per_thread / 4)))
    listed = lengths.longest > max(16, 2 * lengths.mean)
    return GatherSettings(lanes, vector, 1, 4, listed, min(steps, 4 * lanes), steps)
