"""Run the last transforms of many samples at once, on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srforge.data import Entry, map_tensors
from srforge.data.entry import as_batch, upload
from srforge.dataset.staged import Staged, apply, leaves
from srforge.transform.base import Transform
from srforge.transform.geometry import Grid, crop, map_pictures
from srforge.transform.pictures import sample_sizes, sizes_to_cut, trimmed, turned

_SAME_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Rest(NamedTuple):
    """What is left to do for a sample, in this order."""

    steps: tuple[int, ...] = ()
    """Places in the list of batched transforms, which need not travel from a worker."""
    patch: tuple[int, int, int, int] | None = None
    """Top, left, height and width, in cells."""
    code: int | None = None
    """For `flip_rotate`."""


@dataclass(frozen=True)
class Group:
    """The samples at `places` in a batch, which are alike, stacked in their stored types."""

    staged: Staged
    places: list[int]
    rests: list[Rest]


def grouped(samples: Sequence[tuple[Staged, Rest]]) -> list[Group]:
    """As a rule one group, but joined datasets may differ in bit depth or in transforms."""
    alike: dict[object, list[int]] = {}
    for place, (staged, rest) in enumerate(samples):
        form = tuple(
            (key, (v.shape, v.dtype, staged.codings.get(key)) if isinstance(v, Tensor) else None)
            for key, v in leaves(staged.entry)
        )
        alike.setdefault((rest.steps, form), []).append(place)
    return [
        Group(
            replace(
                samples[places[0]][0], entry=Entry.collate([samples[p][0].entry for p in places])
            ),
            places,
            [samples[place][1] for place in places],
        )
        for places in alike.values()
    ]


def finished(
    groups: Sequence[Group], transforms: Sequence[Transform], seeds: np.ndarray, to: torch.device
) -> list[Entry]:
    """The samples of a batch. All that is random about them follows from `seeds`."""
    seed = np.random.SeedSequence(seeds.tolist()).generate_state(1)[0]
    generator, samples = torch.Generator().manual_seed(int(seed)), dict[int, Entry]()
    for group in groups:
        steps = [transforms[place].drawing_from(generator) for place in group.rests[0].steps]
        moved = map_tensors(partial(upload, device=to), group.staged.entry)
        batch = as_batch(replace(group.staged, entry=moved).decoded())
        batch = apply(steps, batch, group.staged.images)  # type: ignore[arg-type]
        if "name" not in moved:
            batch.pop("name", None)
        sizes = None
        for place, sample, rest in zip(group.places, batch.unbatch(), group.rests, strict=True):
            if rest.code is not None:
                sizes = sizes or sizes_to_cut(sample, group.staged.images)
                cut = crop(sample, Grid.of(sizes), *rest.patch) if rest.patch else None
                cut = trimmed(sample, sizes) if cut is None else cut
                samples[place] = turned(cut, sample_sizes(cut), rest.code)
            else:
                samples[place] = sample
    return [samples[place] for place in range(len(samples))]


def surroundings(staged: Staged, grid: Grid, top: int, left: int, side: int) -> Staged:
    """A square window, in cells. Where it passes the edge of the pictures, they are mirrored."""
    above, before = max(0, -top), max(0, -left)
    below, after = max(0, top + side - grid.height), max(0, left + side - grid.width)
    inside = staged.cropped(
        grid, top + above, left + before, side - above - below, side - before - after
    )
    if not (above or before or below or after):
        return inside

    def continued(name: str, picture: Tensor) -> Tensor:
        widths = np.array([(0, 0)] * (picture.ndim - 2) + [(above, below), (before, after)])
        bits = picture.view(_SAME_BITS[picture.itemsize]).numpy(force=True)
        padded = np.pad(bits, widths * grid.ratios[name], "symmetric")
        return torch.from_numpy(padded).view(picture.dtype)

    return replace(inside, entry=map_pictures(continued, inside.entry, grid.ratios))
