"""A validated, canonical CSR structure, and the plans that depend on it alone."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.runtime.arrays import CUPY, Library, View, view_of
from sparsegpu.runtime.context import LaunchContext, open_context
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.dtypes import INT32, INT64, DType
from sparsegpu.runtime.lifetimes import Resource
from sparsegpu.structure.row_lengths import RowLengths

Cached = TypeVar("Cached")
_RLock = type(threading.RLock())  # `threading.RLock` is a Python function around it
Made = TypeVar("Made", bound=Resource)


def index_type(*counts: int) -> DType:
    """The narrowest of our two index types that holds each of `counts`."""
    return INT32 if max(counts) < 1 << 31 else INT64


def entry_rows(indptr: Any, device: Device) -> Any:
    """The row of each entry."""
    xp = device.xp
    return xp.searchsorted(indptr[1:], xp.arange(int(indptr[-1]), dtype=indptr.dtype), side="right")


class Cache:
    """A bounded cache. An entry is built once, and is complete before another thread can see it."""

    def __init__(self, limit: int) -> None:
        self._entries: dict[Hashable, Any] = {}
        self._limit = limit
        self._building = _RLock()

    def get(self, key: Hashable, build: Callable[[], Cached]) -> Cached:
        entry: Cached | None = self._entries.get(key)
        if entry is None:
            with self._building:
                entry = self._entries.get(key) or build()
                if key not in self._entries and len(self._entries) >= self._limit:
                    del self._entries[next(iter(self._entries))]
                self._entries[key] = entry
        return entry

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def clear(self) -> None:
        with self._building:
            self._entries.clear()


class Pattern(Resource):
    is_shared = False  # whether an array of it is a user's
    replayers: "weakref.WeakSet[Any] | None" = None  # the storages whose replays may hold its plans

    def __init__(self, shape: tuple[int, int], indices: Any, indptr: Any, lengths: RowLengths, device: Device) -> None:
        super().__init__(device)
        self.shape, self.nnz = shape, len(indices)
        self.indices, self.indptr, self.lengths = indices, indptr, lengths
        self.index_types = indices.dtype, indptr.dtype
        self.structures = Cache(limit=12)  # the row order, the transposes, the tables and a copy
        self.plans = Cache(limit=256)  # a few hundred bytes for each layout and type of operands

    @functools.cached_property
    def descriptors(self) -> Cache:
        """cuSPARSE's, each with its workspace."""
        return Cache(limit=8)

    def unshared(self) -> "Pattern":
        """Itself; or if a user has one of its arrays, a copy, which is made once."""

        def build() -> Pattern:
            indices, indptr = (copy_to(view_of(array), self.device) for array in (self.indices, self.indptr))
            return Pattern(self.shape, indices, indptr, self.lengths, self.device)

        return self.structures.get("copy", build) if self.is_shared else self

    def derived(self, key: Hashable, make: Callable[[LaunchContext], Made], caller: LaunchContext | None) -> Made:
        """What `make` gives, made once."""
        return self.structures.get(key, lambda: made_to_last(self, make, caller))

    def clear_plans(self) -> None:
        for cache in (self.plans, self.descriptors, self.structures):
            cache.clear()
        for storage in list(self.replayers or ()):
            storage.forget_replays()


Entries = tuple[Pattern, Any]  # with contiguous values, as an array of the device's namespace


def with_lengths(
    context: LaunchContext, shape: tuple[int, int], indices: Any, indptr: Any, lengths: RowLengths
) -> Pattern:
    """The pattern of valid arrays, in the narrowest index types."""
    indices, offset = indices.astype(index_type(shape[1]), copy=False), index_type(lengths.nnz, shape[0])
    return Pattern(shape, indices, indptr.astype(offset, copy=False), lengths, context.device)


def made_to_last(source: Resource, make: Callable[[LaunchContext], Made], caller: LaunchContext | None) -> Made:
    """What `make` derives from `source`, on CuPy's stream. If that is the caller's, only other streams wait."""
    if caller:
        caller.refuse_capture("the matrix must be planned first; run the product once beforehand")
    if caller and caller.is_on_cupys_stream():
        caller.uses(source)
        caller.fills(made := make(caller))
        return made
    with open_context(source.device) as context:
        made = make(context)
        context.synchronize()
    return made


class Held(Resource):
    """An array that outlives a call. It is NumPy's or CuPy's, in memory from the pool of `library`."""

    def __init__(self, array: Any, library: Library = CUPY) -> None:
        self.array, self.view = array, view_of(array)
        Resource.__init__(self, self.view.device, None if library is CUPY else library.stream)


def row_table(context: LaunchContext, pattern: Pattern, make: Callable[[LaunchContext, Pattern], Any]) -> View:
    """The array that `make` derives from a pattern's rows."""
    table = pattern.derived(make, lambda own: Held(make(own, pattern)), context)
    context.uses(table)
    return table.view
