"""Work that the members of a combiner do once for all of them."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch

Memo = dict[Hashable, Any] | None
"""None for a metric that is called on its own."""
T = TypeVar("T")


class SharedFields(dict[str, Any]):
    """The fields of one call of a combiner, with a place for work that its members share."""

    memo: Memo


def once(memo: Memo, task: Hashable, inputs: Mapping[str, Any], work: Callable[[], T]) -> T:
    """The result of `work`, reused if `task` was already done on these very inputs."""
    if memo is None:
        return work()
    wants_graph = torch.is_grad_enabled()
    done = memo.setdefault(task, [])
    for earlier, has_graph, result in done:
        # What a watched metric left has no graph, and would cut the gradient of a trained one.
        if has_graph >= wants_graph and all(earlier.get(n) is v for n, v in inputs.items()):
            return result
    result = work()
    done.append((inputs, wants_graph, result))
    return result
