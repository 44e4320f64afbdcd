"""Read ahead on threads, in order and in bounded memory."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch

_MOST_THREADS = 16  # Each holds two decoded samples.
_LONG_WAIT = 0.25  # Seconds.


def read_ahead[Item, Result](
    read: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int | None = None,
    ahead: int = 0,
) -> Generator[Result]:
    """`map(read, items)` on threads, by default as many as torch uses. Decoders release the GIL.

    At least `ahead` items are read while the caller is busy, even by one thread.
    """
    threads = min(threads or torch.get_num_threads(), _MOST_THREADS)
    if threads == 1 and not ahead:
        yield from map(read, items)
        return
    # The first goes alone, so that what a dataset sets up lazily is set up once.
    items = iter(items)
    yield from map(read, islice(items, 1))
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) >= max(2 * threads, ahead + 1):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def ask_disk[Item, Result](
    ask: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """`map(ask, items)` for brief looks at files, which threads only speed up on a slow disk."""
    items, began, worked = iter(items), time.monotonic(), time.thread_time()
    while some := list(islice(items, 64)):
        yield from map(ask, some)
        if time.monotonic() - began > _LONG_WAIT + 8 * (time.thread_time() - worked):
            yield from read_ahead(ask, items, _MOST_THREADS)
