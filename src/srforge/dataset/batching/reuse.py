"""The names under which decoded samples are found again, and never after anything has changed."""

import os
import socket
import uuid
from collections.abc import Iterator
from functools import cache
from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor

from srforge.data import is_built_in
from srforge.dataset.base import Dataset, Samples, View, pipelines
from srforge.dataset.batching.store import Packing
from srforge.dataset.fingerprint import fingerprint, holds_own_code
from srforge.dataset.patched import PatchedDataset
from srforge.dataset.staged import Transform
from srforge.transform.lineage import links_of

_sets_shared = count()


def nodes(dataset: Samples) -> Iterator[Samples]:
    """A dataset, and all that it draws from."""
    yield dataset
    for inner in dataset.datasets if isinstance(dataset, View) else ():
        yield from nodes(inner)


def steps_of(dataset: Samples) -> list[Transform]:
    """The transforms of all its pipelines. A record names one by its place here."""
    return [step for _, steps in pipelines(dataset) for step in steps]


def _recipe(dataset: Samples) -> list[object] | None:
    """What makes samples of the files. None with code of the user's, which may read anything."""
    recipe: list[object] = []
    for node in nodes(dataset):
        if not isinstance(node, Dataset) or not is_built_in(node):
            return None
        own = () if isinstance(node, View) else (node._recipe, set(node._file_images()))
        tiles = node.field_sizes if isinstance(node, PatchedDataset) else None
        recipe.append((type(node), own, tiles, node.image_fields, len(node.transforms)))
    for _, steps in pipelines(dataset):
        fixed = list(takewhile(lambda step: not getattr(step, "random", True), steps))
        recipe.append((fixed, len(steps), links_of(steps)))
    # A record of a transform that stands in two places does not say which of them it meant.
    identities = list(map(id, steps_of(dataset)))
    recipe.append(list(map(identities.index, identities)))
    return None if holds_own_code(recipe) else recipe


def stamp_of(dataset: Samples, index: int) -> bytes:
    """Changes with the size or the times of a sample's files."""
    assert isinstance(dataset, Dataset)
    return bytes.fromhex(fingerprint(dataset._identity(index), watch_paths=True))[:16]


def lasting_name(dataset: Samples, first: Packing, pixels: Tensor) -> str | None:
    """For any run on this machine. The first sample, freshly decoded, shows a changed decoder."""
    if (recipe := _recipe(dataset)) is None:
        return None
    return _name(recipe, stamp_of(dataset, 0), len(dataset), first.sample.images, pixels)


def passing_name(dataset: Samples, probes: list[Tensor], shared: bool) -> str:
    """For this process or, if `shared`, for the ranks that were launched with it."""
    if not shared:
        return uuid.uuid4().hex
    launch = os.getppid(), os.environ.get("MASTER_PORT")
    return _name(launch, next(_sets_shared), len(dataset), probes)


@cache
def _source() -> list[bytes]:
    """The code that makes and stores samples, which may change while the version does not."""
    root, parts = Path(__file__).parents[2], ("data", "dataset", "files", "ops", "transform")
    return [path.read_bytes() for part in parts for path in sorted((root / part).rglob("*.py"))]


def _name(*parts: object) -> str:
    here = _source(), socket.gethostname(), str(torch.__version__)
    return fingerprint(here, parts, watch_paths=False)[:32]
