"""From `KEY=[a, b]` to named sets of overrides."""

import hashlib
import re
from collections.abc import Sequence
from itertools import product
from typing import Any

import yaml

from srforge.config.document import parse
from srforge.config.source import Problems, Source
from srforge.config.tree import children, names_in, walk
from srforge.errors import BadValueError
from srforge.evaluation.names import distinct_ends

_LONGEST_FOLDER = 80


def variants(vary: Sequence[str]) -> dict[str, list[str]]:
    """The overrides of each combination of values, under a short name.

    >>> variants(["loss._target=[L1, MSE]", "training.lr=[1e-3]"])["loss=MSE,lr=1e-3"]
    ['loss._target=MSE', 'training.lr=1e-3']
    """
    keys = [each.partition("=")[0].strip() for each in vary]
    if len(set(map(names_in, keys))) < len(keys):
        raise BadValueError("A key is varied twice. Put all its values in one list.")
    if ("system", "seed") in map(names_in, keys):
        raise BadValueError("Vary the seed with --seeds N, which counts up from system.seed.")
    telling = ["/".join(n for n in names_in(k) if n not in ("params", "_target")) for k in keys]
    ends = distinct_ends(telling) if len(set(telling)) == len(keys) else keys
    axes = [
        [(f"{end.replace('/', '.')}={name}", f"{key}={text}") for name, text in _values(each)]
        for each, key, end in zip(vary, keys, ends, strict=True)
    ]
    return {",".join(n for n, _ in chosen): [o for _, o in chosen] for chosen in product(*axes)}


def folder_name(variant: str) -> str:
    """A variant's name as any file system takes it.

    >>> folder_name("lr=1e-3"), folder_name("data=../b")
    ('lr=1e-3', 'data=.._b-c4dda7')
    """
    safe = re.sub(r"[^\w=,.+-]+", "_", variant)[:_LONGEST_FOLDER].strip(".")
    digest = hashlib.sha256(ascii(variant).encode()).hexdigest()[:6]
    return safe if safe == variant else f"{safe}-{digest}"


def _values(axis: str) -> list[tuple[str, str]]:
    """A name for each value, and its text as it was typed."""
    key, _, text = axis.partition("=")
    problems = Problems()
    values = parse(text, Source(f"--vary {key}"), problems)
    problems.raise_any()
    if not names_in(key) or not isinstance(values, list) or not values:
        raise BadValueError(
            f"{axis!r} is not a key with a list of values. Write --vary 'training.lr=[1e-3, 1e-4]'."
        )
    if any(value in values[:index] for index, value in enumerate(values)):
        raise BadValueError(f"{axis!r} has a value twice. For repeated runs, use --seeds.")
    nodes = next(yaml.compose_all(text, yaml.SafeLoader)).value
    texts = [text[node.start_mark.index : node.end_mark.index] for node in nodes]
    names = list(map(_name, values, texts))
    return [(n if names.count(n) == 1 else t, t) for n, t in zip(names, texts, strict=True)]


def _name(value: Any, text: str) -> str:
    """A node goes by its values, without their keys and its `io`."""
    leaves = [str(leaf) for path, leaf in walk(value) if not children(leaf) and "io" not in path]
    return "+".join(leaves) if children(value) and leaves else text.strip("'\"")
