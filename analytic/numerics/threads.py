"""A thread pool with as many threads as BLAS is allowed, while BLAS itself is limited to one.

BLAS's threads wait for each other by spinning. When other work has the cores, that can make a fit ten times slower.
"""

import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController

_MAX_CHUNK_SIZE = 32  # items that a thread takes at once
_CORE_COUNT = os.cpu_count() or 1
_blas_lock = threading.Lock()
_thread_state = threading.local()


def reduce_in_threads[Item, Out](
    function: Callable[[Item], Out], items: Sequence[Item], combine: Callable[[Out, Out], Out], serial: bool = False
) -> Out:
    """Apply `function` to the `items` on threads, or in sequence if `serial`, and `combine` the results in order."""

    def reduce_chunk(chunk: Sequence[Item]) -> Out:
        return functools.reduce(combine, map(function, chunk))

    if serial or len(items) == 1:
        return reduce_chunk(items)
    with limit_blas_threads() as thread_count:
        if thread_count == 1:
            return reduce_chunk(items)
        # Each dispatch stalls the threads, so they take equal chunks of items, small enough to respond to Ctrl-C.
        chunk_count = thread_count * math.ceil(len(items) / (thread_count * _MAX_CHUNK_SIZE))
        edges = sorted({len(items) * i // chunk_count for i in range(chunk_count + 1)})
        with ThreadPoolExecutor(thread_count) as pool:
            return functools.reduce(combine, pool.map(reduce_chunk, [items[i:j] for i, j in itertools.pairwise(edges)]))


@contextmanager
def limit_blas_threads() -> Iterator[int]:
    """Limit BLAS to one thread, and yield the number that it had. This may be nested, or used as a decorator.

    The limit is the whole process's, so a caller on another thread gets 1.
    """
    if not _blas_lock.acquire(blocking=False):
        yield getattr(_thread_state, "threads", 1)
        return
    try:
        _thread_state.threads = max(
            (pool.num_threads for pool in _get_blas_controller().lib_controllers), default=_CORE_COUNT
        )
        with _get_blas_controller().limit(limits=1):
            yield _thread_state.threads
    finally:
        _thread_state.threads = 1
        _blas_lock.release()


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
