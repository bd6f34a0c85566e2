"""The part of NumPy that laying out a format needs, for vectors of integers on a GPU.

CuPy has it all, but compiles a kernel for each operation and mix of types: eighty for one race, which takes it twenty
seconds. Here one kernel does nearly everything.
"""

from typing import Any

import numpy as np

from sparsegpu.dense.integers import functions
from sparsegpu.dense.integers.integers import Integers
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.dtypes import INT32


def namespace(device: Device) -> Any:
    return np if device is CPU else functions


def wrapped(array: Any) -> Any:
    """A NumPy or CuPy vector, as its device's namespace takes it."""
    return array if isinstance(array, np.ndarray | Integers) else Integers(array)


def unwrapped(array: Any) -> Any:
    return array.array if isinstance(array, Integers) else array


def on_host(array: Any) -> Any:
    return array.get() if isinstance(array, Integers) else array


def starts(counts: Any, xp: Any) -> Any:
    """Where each of a list of stretches starts, and then their total."""
    return xp.concatenate([xp.zeros(1, INT32), counts.cumsum(dtype=INT32)])


def inverse(order: Any, xp: Any) -> Any:
    """The place of each number in a permutation."""
    places = xp.empty(len(order), INT32)
    places[order] = xp.arange(len(order), dtype=INT32)
    return places
