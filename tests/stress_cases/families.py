"""Which case a number stands for. Consecutive cases form a family, which shares its kernels."""

import contextlib
import dataclasses
import warnings

import graph_support
import numpy as np
import scipy.sparse
from forcing import CANDIDATES, CHOICES, choosing, forcing
from support import EXACT, FLOATING

from sparsegpu.runtime import dtypes
from stress_cases import dense, everyday, learning, methods, ported, whole
from stress_cases.case import Case, pick
from stress_cases.conditions import CONDITIONS

FAMILY = 100
WIDTHS = [1, 1, 2, 3, 4, 7, 8, 16, 20, 32, 33, 64, 128, 130]
REAL, OF_BLAS, WIDE_REAL = FLOATING[:4], FLOATING[2:], FLOATING[2:4]

# Each operation's share of the families, and its types if it does not take all. The slow ones have small shares.
OPERATIONS = {
    dense.product: (56, None),
    dense.minibatch: (6, None),
    dense.streamed: (6, None),
    dense.extreme: (6, None),
    dense.sampled: (6, None),
    dense.transposed: (6, None),
    dense.contracted: (6, None),
    everyday.to_sparse: (6, None),
    everyday.to_dense: (4, None),
    everyday.merged: (4, None),
    everyday.mapped: (4, None),
    everyday.reduced: (4, None),
    everyday.selected: (4, None),
    everyday.stacked: (4, None),
    methods.idiom: (6, None),
    methods.member: (2, None),
    methods.made: (4, None),
    ported.by_pointers: (3, OF_BLAS),
    ported.by_descriptors: (4, FLOATING),
    learning.on_a_graph: (12, REAL),
    learning.accelerated: (3, WIDE_REAL),
    learning.differentiated: (4, WIDE_REAL),
    learning.pruned: (4, REAL),
    learning.traced: (1, WIDE_REAL),
    whole.saved: (2, None),
    whole.backed: (2, OF_BLAS),
    whole.distributed: (1, WIDE_REAL),
    whole.solved: (3, OF_BLAS),
    whole.decomposed: (2, OF_BLAS),
}
# The first round has each operation once.
ORDER = [it for turn in range(56) for it, (share, _) in OPERATIONS.items() if turn < share]


@dataclasses.dataclass
class Family:
    operation: object
    number: int  # among the operation's families
    method: str
    values: np.dtype
    operand: np.dtype
    out: np.dtype
    width: int

    @classmethod
    def numbered(cls, number):
        rng, (rounds, at) = np.random.default_rng([0, number]), divmod(number, len(ORDER))
        operation = ORDER[at]
        share, types = OPERATIONS[operation]
        values = operand = pick(rng, types or (EXACT if rng.random() < 0.15 else FLOATING + FLOATING[2:3] * 3))
        if not types and rng.random() < 0.2:
            operand = pick(rng, EXACT + FLOATING)
        out = dtypes.product_type(values, operand)
        method = "raced" if operation in (learning.on_a_graph, learning.pruned) and rng.random() < 0.1 else "plain"
        if operation is dense.product and not dtypes.is_exact(out):
            method = pick(rng, ["plain"] * 5 + ["cusparse", "cusparse", "raced", *CHOICES, *CANDIDATES])
        if method == "windows":
            values = operand = out = pick(rng, FLOATING[:2])
        if rng.random() < 0.2:
            out = pick(rng, [dtype for dtype in FLOATING if dtypes.same_kind(out, dtype)])
        width = 1 if "merge path" in method else pick(rng, WIDTHS)
        return cls(operation, rounds * share + ORDER[:at].count(operation), method, values, operand, out, width)

    @contextlib.contextmanager
    def setting(self, device):
        """What its cases need of the whole process."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", scipy.sparse.SparseEfficiencyWarning)
            warnings.filterwarnings("error", ".*runs PyG's own code")
            if self.method in CANDIDATES or self.method in CHOICES:
                stack.enter_context((forcing if self.method in CANDIDATES else choosing)(self.method))
            if device == "cuda" and self.operation in (learning.on_a_graph, learning.accelerated):
                stack.enter_context(graph_support.kernels())
            if self.operation is whole.distributed:
                stack.enter_context(whole.cluster())
            yield


def condition_of(number):
    return pick(np.random.default_rng([2, number]), CONDITIONS)


def run(number, device):
    """Inside its family's setting."""
    family = Family.numbered(number // FAMILY)
    condition_of(number)(lambda shared: Case(number, family, device, shared))
