"""Work on several threads whose results come back in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from itertools import chain, islice
from typing import TypeVar

import joblib

_MOST_THREADS = 8
"""Each holds a block in memory, and more would only queue for Python's lock."""

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def thread_count() -> int:
    return min(max(joblib.cpu_count(), 2), _MOST_THREADS)


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], n_threads: int | None = None
) -> Generator[Result, None, None]:
    """`work` on each item. The threads run only a little ahead of the caller, to bound memory."""
    items, n_threads = iter(items), n_threads or thread_count()
    first = list(islice(items, 2))
    if len(first) < 2:  # Starting a thread would take longer than a small piece of work.
        yield from map(work, first)
        return
    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(n_threads, thread_name_prefix="mmidax") as threads:
        try:
            for item in chain(first, items):
                waiting.append(threads.submit(copy_context().run, work, item))
                if len(waiting) > n_threads:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)
