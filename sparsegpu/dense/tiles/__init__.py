"""What the dense kernels share: their terms and operators, and how a tile walks any strides."""

from sparsegpu.dense.tiles.operators import (
    KEEP_LEFT,
    NEUTRAL,
    REAL_ONLY,
    Arithmetic,
    Binary,
    Comparison,
    Function,
    Operator,
    Operators,
    Unary,
    compute_type,
)
from sparsegpu.dense.tiles.terms import PLAIN, Epilogue, Factor, Form, Term

__all__ = ["Arithmetic", "Binary", "Comparison", "Function", "Operator", "Operators", "Unary", "compute_type"]
__all__ += ["KEEP_LEFT", "NEUTRAL", "REAL_ONLY", "Epilogue", "Factor", "Form", "PLAIN", "Term"]
