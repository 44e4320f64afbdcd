"""Short names for methods that are given by their paths."""

import re
from collections.abc import Sequence
from pathlib import Path


def distinct_ends(paths: Sequence[str]) -> list[str]:
    """The last part of each path, with as many of those before it as tell all of them apart.

    >>> distinct_ends(["/results/edsr/x4", "/results/span/x4", "bicubic"])
    ['edsr/x4', 'span/x4', 'bicubic']
    """
    parts = [Path(path).parts for path in paths]
    for depth in range(1, max(map(len, parts), default=0) + 1):
        if len(set(ends := [Path(*each[-depth:]).as_posix() for each in parts])) == len(ends):
            return ends
    return list(paths)


def shared_name(paths: Sequence[str]) -> str:
    """One name for the runs of several seeds: without the number that differs, or the shortest.

    >>> shared_name(["l1_s9", "l1_s10"]), shared_name(["l1/seed0", "l1/seed1"])
    ('l1', 'l1')
    >>> shared_name(["again", "l1"])
    'l1'
    """
    pieces = [re.split(r"(\d+)", path) for path in paths]
    if len({tuple(each[::2]) for each in pieces}) > 1:
        return min(paths, key=len)
    marked = "".join(same[0] if len(set(same)) == 1 else "\0" for same in zip(*pieces, strict=True))
    return re.sub(r"([-_.,/](seed|run|s)?[-_=]?|seed)?\0", "", marked)
