"""A product with a number added to each row of its result, as in a linear layer."""

from sparsegpu.dense import engine
from sparsegpu.dense.tiles import Binary, Term
from sparsegpu.product.dispatch import multiply, plan_for
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.structure.storage import Oriented


def multiply_and_add(context: LaunchContext, matrix: Oriented, dense: View, out: View, bias: View) -> None:
    """`out = matrix @ dense + bias[:, None]`, for a new `out` of the bias's type.

    The kernel adds the bias if it can, or else the copy out of a temporary does. Only failing both does it take a pass.
    """
    storage, product = matrix[0], out
    if storage.nnz:
        plan = plan_for(context, matrix, dense, out, overlaps=False, blends=False)
        if plan.copies.why_stage:
            product = context.scratch(out.shape, plan.copies.staged_type)
            plan = plan._replace(copies=plan.copies._replace(why_stage=None))
        elif plan.copies.launcher.adds_bias:
            plan.run(context, storage, dense, out, 1, 0, None, bias)
            return
        plan.run(context, storage, dense, product)
    else:
        multiply(context, matrix, dense, out)
    rows = bias.restrided(out.shape, bias.strides + (0,) * (len(out.shape) - 1))
    engine.combine(context, [Term(product), Term(rows)], (Binary.ADD,), out, out.dtype)
