"""The ways to call a criterion, and the work that the members of a combiner share in one call."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from srforge.data import Bindable
from srforge.errors import BadTypeError

Memo = dict[Hashable, Any] | None
"""None for a metric that is called on its own."""


class SharedFields(dict[str, Any]):
    """The fields of one call of a combiner, with a place for work that its members share."""

    memo: Memo


def fields_of_call(
    owner: str, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Mapping[str, Any] | None:
    """The fields given as an entry or as keywords; None for a call with positional inputs."""
    if not args:
        if "entry" not in keywords or not isinstance(keywords["entry"], Mapping):
            return keywords
        args, keywords = (keywords["entry"],), {k: v for k, v in keywords.items() if k != "entry"}
    if keywords:
        raise BadTypeError(
            f"{owner} takes an entry, or keywords, or positional inputs, but not a mix of them."
        )
    return args[0] if len(args) == 1 and isinstance(args[0], dict | Mapping) else None


def read_call(
    metric: Bindable, name: str, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """A metric's inputs, and the fields that they were read from."""
    binding, fields = metric.binding, fields_of_call(name, args, keywords)
    names = binding.parameters.names
    if args and len(names) == 1 and type(fields) is dict:  # It may be one band dict.
        fields = fields if binding.fields()[names[0]] in fields else None
    if fields is not None:
        return binding.read(fields, metric), fields
    if len(args) != len(names):
        raise BadTypeError(
            f"{name} takes {len(names)} positional inputs ({', '.join(names)}), but got "
            f"{len(args)}. Pass None for an optional one, or use keywords or an Entry."
        )
    return dict(zip(names, args, strict=True)), {}


def once[T](memo: Memo, task: Hashable, inputs: Mapping[str, Any], work: Callable[[], T]) -> T:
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
