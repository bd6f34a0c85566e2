"""A pattern with its values, and the rule that keeps a transposed product from using stale ones."""

from typing import Any

from sparsegpu.dense.copy import packed
from sparsegpu.dense.transfer import copy_to, view_of
from sparsegpu.runtime.devices import HOST
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.libraries import CUPY, Library
from sparsegpu.runtime.queues import Lasting, Queue
from sparsegpu.runtime.views import View
from sparsegpu.sparse.pattern import Pattern
from sparsegpu.sparse.transposition import transposition_of


class Values(Lasting):
    def __init__(self, array: Any, library: Library = CUPY) -> None:
        self.array, self.view = array, view_of(array)
        super().__init__(self.view.device, library)


class Storage:
    """What a matrix and its transposed view share.

    Values in the transposed order are cached only while no outside reference to `values` can exist. Once
    one may, even as a bare pointer, they are reordered for each product.
    """

    def __init__(self, pattern: Pattern, values: Any, shared_with: Library | None = None) -> None:
        self.pattern, self.values = pattern, Values(values, shared_with or CUPY)
        self.device, self.dtype = pattern.device, self.values.view.dtype
        self.writers: tuple[Library, ...] = (shared_with,) if shared_with else ()  # that may change `values`
        self.reserved: list[object] = []  # what captured graphs use
        self._reordered: Values | None = None

    def expose(self) -> Any:
        """The values, for a user to read or write from now on."""
        if CUPY not in self.writers:
            self.writers += (CUPY,)
            if self.values.pending:  # products so far were not ordered with CuPy's stream
                self.values.wait()
        self._reordered = None
        return self.values.array

    def clear_cache(self) -> None:
        self.pattern.clear_plans()
        self._reordered = None

    def queue(self, library: Library = CUPY, *others: Library) -> Queue:
        """A queue that is ordered with any stream on which the values may be written."""
        return Queue(self.device, library, *[it for it in (*others, *self.writers) if it is not library])

    def pattern_for(self, transposed: bool, queue: Queue | None = None) -> Pattern:
        return transposition_of(self.pattern, queue).pattern if transposed else self.pattern

    def values_for(self, queue: Queue, transposed: bool) -> View:
        """Contiguous values for one product on the GPU, as they are when the queue reaches it."""
        values = self.values
        if transposed and not self.writers and not queue.is_capturing():
            values = self._reordered = self._reordered or Values(self.copy_of_values(transposed))
            transposed = False
        queue.uses(values)
        if not transposed:
            return values.view if values.view.is_c_contiguous() else packed(queue, values.view)
        target = queue.scratch(values.view.shape, self.dtype)
        transposition_of(self.pattern, queue).reorder(queue, values.view, target.pointer)
        return target

    def copy_of_values(self, transposed: bool) -> Any:
        if self.device == HOST:
            array = self.values.array
            return array[transposition_of(self.pattern).sources] if transposed else array.copy()
        with self.queue() as queue:
            if not transposed:
                return copy_to(self.values.view, self.device)
            array = cupy.ndarray(self.pattern.nnz, self.dtype)
            transposition_of(self.pattern, queue).reorder(queue, self.values.view, array.data.ptr)
            queue.synchronize()
            return array
