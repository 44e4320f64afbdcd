"""Short names for methods that are given by their paths."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from srforge.evaluation.results import Evaluation, View

_LONG = 24
_ONLY_A_NUMBER = re.compile(r"(seed[-_=]?)?\d+(:.*)?")


def distinct_ends(paths: Sequence[str]) -> list[str]:
    """The last part of each path, with as many of those before it as tell it from the others.

    >>> distinct_ends(["/results/edsr/x4", "/results/span/x4", "/runs/ours", "/runs/l1/seed0"])
    ['edsr/x4', 'span/x4', 'ours', 'l1/seed0']
    """
    parts, ends = [Path(path).parts for path in paths], []
    for own in parts:
        depth = 2 if own and _ONLY_A_NUMBER.fullmatch(own[-1]) else 1
        while depth < len(own) and sum(each[-depth:] == own[-depth:] for each in parts) > 1:
            depth += 1
        ends.append(Path(*own[-depth:]).as_posix())
    return ends if len(set(ends)) == len(ends) else list(paths)


def short_path(path: str) -> str:
    """A long path by its last two parts, for a heading."""
    return Path(*Path(path).parts[-2:]).as_posix() if len(path) > _LONG else path


def shortened(evaluation: Evaluation) -> Evaluation:
    """Without long paths as the names of the set and the methods, to fit under a picture."""
    ends = zip(evaluation.results, distinct_ends(list(evaluation.results)), strict=True)
    short = {name: end if len(name) > _LONG else name for name, end in ends}
    if len(set(short.values())) < len(short):
        short = {}

    def renamed(by_method: Mapping[str, Any]) -> dict[str, Any]:
        return {short.get(name, name): value for name, value in by_method.items()}

    def view(image: str) -> View | None:
        seen = evaluation.view(image)
        return seen and replace(seen, predictions=renamed(seen.predictions))

    return replace(
        evaluation,
        title=short_path(evaluation.title),
        results=renamed(evaluation.results),
        histories=renamed(evaluation.histories),
        costs=renamed(evaluation.costs),
        view=view,
    )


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
