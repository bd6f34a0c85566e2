"""Stands for a matrix where only arrays and numbers can go: in PyTorch's operators and compiled graphs."""

import itertools
import weakref

import numpy as np

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.devices import device_name
from sparsegpu.sparse.storage import Storage

_numbers = itertools.count()
_holders: "weakref.WeakValueDictionary[int, _Holder]" = weakref.WeakValueDictionary()


class _Holder(bytearray):
    """The memory of a key. So a tensor over the key keeps the matrix alive, for a backward pass to come."""

    storage: Storage


class Handle:
    """All that tracing needs of a matrix, as plain attributes."""

    def __init__(self, storage: Storage, is_writable: bool = False) -> None:
        self._number = next(_numbers)
        holder = _holders[self._number] = _Holder(self._number.to_bytes(8, "little"))
        holder.storage = storage
        self.key = np.frombuffer(holder, "<i8")
        self.shape, self.nnz = storage.pattern.shape, storage.pattern.nnz
        self.type_name, self.device = dtypes.name_of(storage.dtype), device_name(storage.device)
        self.is_writable = is_writable or bool(storage.writers)

    def retire(self) -> None:
        """Before the values can first be written: a backward pass that is still to come gets them as they are."""
        del self.key
        if holder := _holders.get(self._number):
            holder.storage = holder.storage.copied(False)


def storage_for(number: int) -> Storage:
    holder = _holders.get(number)
    if holder is None:
        raise RuntimeError("the CSRArray of this operation no longer exists; keep it until the backward pass is done")
    return holder.storage
