"""A pattern with its values, and the rule that keeps a transposed product from using stale ones."""

import weakref
from typing import Any

import numpy as np

from sparsegpu.dense.elementwise.copy import copy, copy_to, packed
from sparsegpu.runtime.arrays import CUPY, Library, View, view_of
from sparsegpu.runtime.context import LaunchContext, WaitingContext, hold_until_waited, open_context
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.replay import Recorder, Replays
from sparsegpu.structure.pattern import Cache, Entries, Held, Pattern, made_to_last
from sparsegpu.structure.transposition.transposition import transposition_of


class Storage:
    """What a matrix and its transposed view share.

    Values in the transposed order are cached only while no outside reference to `values` can exist. Once
    one may, even as a bare pointer, they are reordered for each product.
    """

    is_unused = True  # until the first `A @ B`

    def __init__(self, pattern: Pattern, values: Any, shared_with: Library | None = None) -> None:
        self.pattern, self.values = pattern, Held(values, shared_with or CUPY)
        self.device, self.dtype = pattern.device, self.values.view.dtype
        self.shape, self.nnz = pattern.shape, pattern.nnz
        self.writers: tuple[Library, ...] = (shared_with,) if shared_with else ()  # that may change `values`
        self.reserved: list[object] = []  # what captured graphs use
        self.replays: Replays = {}
        self._reordered: Held | None = None
        self._shown: dict[tuple[bool, str], Held] = {}

    @property
    def plans(self) -> Cache:
        return self.pattern.plans

    def expose(self) -> Any:
        """The values, for a user to read or write from now on."""
        if CUPY not in self.writers:
            self.writers += (CUPY,)
            self.forget_replays()
            if self.values.pending:  # products so far were not ordered with CuPy's stream
                self.values.wait()
        if len(self.writers) > 1:
            with self.context():  # puts CuPy's stream after another library's, on which they may still be in the making
                pass
        self._reordered = None
        return self.values.array

    def structure(self, transposed: bool, name: str) -> Any:
        """The pattern's "indices" or "indptr", for a user, who must not be able to change it: other matrices share it.

        CuPy has no read-only arrays, so on a GPU it is a copy, renewed at each call. That copy lives as long as the
        matrix, since programs take its address and drop it.
        """
        pattern = self.pattern_for(transposed)
        array = getattr(pattern, name)
        if self.device is CPU:
            return np.lib.stride_tricks.as_strided(array, writeable=False)
        with self.context() as context:
            if shown := self._shown.get((transposed, name)):
                context.uses(pattern, shown)
                copy(context, view_of(array), shown.view)
            else:
                shown = self._shown.setdefault((transposed, name), Held(copy_to(view_of(array), self.device)))
        return shown.array.view()

    def clear_cache(self) -> None:
        self.pattern.clear_plans()
        self._reordered = None

    def forget_replays(self) -> None:
        self.replays = {}  # a call that is being recorded goes into the old table

    def described(self, recorder: Recorder | None) -> Recorder | None:
        """The recorder of a call with this matrix, once it knows of the memory that a user may share."""
        if recorder:
            pattern = self.pattern
            recorder.shared = self.values.view, view_of(pattern.indices), view_of(pattern.indptr)
            recorder.borrowed = pattern.borrowed + self.values.borrowed
            vars(pattern).setdefault("replayers", weakref.WeakSet()).add(self)
        return recorder

    def context(
        self, library: Library = CUPY, *others: Library, kind: type[LaunchContext] = LaunchContext
    ) -> LaunchContext:
        """A context that is ordered with any stream on which the values may be written."""
        self.check_borrowed()
        others += self.writers
        others = () if others == (library,) else tuple([it for it in others if it is not library])
        context = open_context(self.device, library, *others, kind=kind)
        context.reserve = self.reserved
        return context

    def check_borrowed(self) -> None:
        for borrowed in self.pattern.borrowed + self.values.borrowed:
            borrowed.check()

    def working(self, *inputs: object) -> LaunchContext:
        """For work in the array namespace that is complete on exit. It follows any views and storages given."""
        libraries: list[Library] = []
        for other in inputs:
            if isinstance(other, Storage):
                other.check_borrowed()
                libraries += other.writers
            elif isinstance(other, View) and other.device is self.device:
                libraries.append(other.library)
        return self.context(CUPY, *libraries, kind=WaitingContext)

    def entries(self, transposed: bool) -> Entries:
        """The pattern and its contiguous values, to be read while `working`."""
        if not transposed and self.values.view.is_c_contiguous():
            return self.pattern, self.values.array
        if transposed and not self.writers:
            (values := self._kept_reordered(None)).finish()
            hold_until_waited(values)
            return self.pattern_for(True), values.array
        return self.pattern_for(transposed), self.copy_of_values(transposed)

    def copied(self, transposed: bool) -> "Storage":
        """With values of its own. It shares the pattern, which never changes."""
        return Storage(self.pattern_for(transposed), self.copy_of_values(transposed))

    def _reordered_copy(self, context: LaunchContext) -> Held:
        values = Held(self.device.xp.ndarray(self.nnz, self.dtype))
        transposition_of(self.pattern, context).reorder(context, self.values.view, values.view)
        return values

    def _kept_reordered(self, caller: LaunchContext | None) -> Held:
        values = self._reordered = self._reordered or made_to_last(self.values, self._reordered_copy, caller)
        return values

    def pattern_for(self, transposed: bool, context: LaunchContext | None = None) -> Pattern:
        if not context:  # or opening it has checked them
            self.check_borrowed()
        if not transposed:
            return self.pattern
        hold_until_waited(pattern := transposition_of(self.pattern, context).pattern)
        return pattern

    def values_for(self, context: LaunchContext, transposed: bool) -> View:
        """Contiguous values for one product, as they are when its stream reaches it."""
        values = self.values
        if transposed and not self.writers and not context.is_capturing():
            values, transposed = self._kept_reordered(context), False
        context.uses(values)
        if not transposed:
            return values.view if values.view.is_c_contiguous() else packed(context, values.view)
        target = context.scratch(values.view.shape, self.dtype)
        transposition_of(self.pattern, context).reorder(context, values.view, target)
        return target

    def copy_of_values(self, transposed: bool) -> Any:
        with self.context() as context:
            if not transposed:
                return copy_to(self.values.view, self.device)
            values = self._reordered_copy(context)
            context.synchronize()
            return values.array


Oriented = tuple[Storage, bool]  # with whether the matrix is the transpose of what is stored


def shape_of(storage: Storage, transposed: bool) -> tuple[int, int]:
    return storage.shape[::-1] if transposed else storage.shape
