"""Patches that favour rare classes: where each class lies, and draws that are aimed there."""

from collections import defaultdict

import numpy as np
import torch

from srforge.data.colours import IGNORED
from srforge.dataset.batching.decoded import Decoded
from srforge.dataset.batching.store import Slot, slots
from srforge.dataset.staged import Staged
from srforge.dataset.threads import read_ahead
from srforge.errors import BadValueError
from srforge.progress import with_progress

_AIMED = 0.5  # The other patches keep every sample, and the classes' true shares, in sight.
_MOST_PLACES = 1 << 19  # Of one class in a whole set.

# The sample, the pixels that the place stands for, and it and a patch as shares of the sides.
_PLACE = np.dtype([("index", "i4"), ("pixels", "f4"), ("at", "f4", 2), ("patch", "f4", 2)])


class ClassPlaces:
    """Some pixels of each class, from one pass over the samples that training then keeps.

    The pass begins at sample `first`, so that ranks share the decoding.
    """

    def __init__(self, decoded: Decoded, field: str, patch_size: int | None, first: int) -> None:
        self._field, self._patch_size = field, patch_size
        self._most = min(max(_MOST_PLACES // len(decoded.indices), 1), 4096)
        order = [*decoded.indices[first:], *decoded.indices[:first]]
        found = read_ahead(lambda index: self._places_in(decoded.get_or_next(index), index), order)
        by_class = defaultdict(list)
        for places in with_progress(found, "Finding the classes", len(order)):
            decoded.release()
            for label, each in places.items():
                by_class[label].append(each)
        joined = (np.concatenate(by_class[label]) for label in sorted(by_class))
        self._classes = [each[each["index"].argsort(kind="stable")] for each in joined]
        if not self._classes:
            raise self._refusal("holds no labelled pixel")

    def aim(self, draws: np.ndarray, seed: int, epoch: int) -> None:
        """Move some draws, each to a random pixel of a random class."""
        generator = np.random.default_rng([seed % 2**64, epoch, 1])
        classes = generator.integers(len(self._classes), size=len(draws))
        classes[generator.random(len(draws)) >= _AIMED] = -1
        for number, places in enumerate(self._classes):
            aimed, pixels = np.flatnonzero(classes == number), places["pixels"].astype(np.float64)
            chosen = places[generator.choice(len(places), len(aimed), p=pixels / pixels.sum())]
            # Anywhere in the patch, or the network would learn to look at its centre.
            corner = chosen["at"] - generator.uniform(0.1, 0.9, (len(aimed), 2)) * chosen["patch"]
            shares = (corner / np.maximum(1 - chosen["patch"], 1e-9)).clip(0, 1 - 1e-9)
            draws["index"][aimed] = chosen["index"]
            draws["top"][aimed], draws["left"][aimed] = shares.T

    def _places_in(self, sample: Staged, index: int) -> dict[int, np.ndarray]:
        slot = sample.entry.get(self._field)
        if not isinstance(slot, Slot):
            raise self._refusal(f"is no image of the samples, which hold {', '.join(sample.entry)}")
        labels = slot.arena.coding.decode(slot.view()).flatten()
        if len(labels) != slot.height * slot.width or not torch.equal(labels, labels.long()):
            raise self._refusal("is no map of classes")
        values = labels.long().numpy()
        counted = (values >= 0) & (values != IGNORED)
        mask = sample.entry.get(f"{self._field}_mask")
        if isinstance(mask, Slot) and mask.view().numel() == len(values):
            counted &= mask.view().numpy().ravel() != 0
        finest = np.max([(each.height, each.width) for each in slots(sample)], axis=0)
        found, generator = {}, np.random.default_rng(index)
        for label in np.unique(values[counted]).tolist():
            pixels = np.flatnonzero(counted & (values == label))
            chosen = generator.choice(pixels, min(self._most, len(pixels)), replace=False)
            found[label] = places = np.zeros(len(chosen), _PLACE)
            places["index"], places["pixels"] = index, len(pixels) / len(chosen)
            at = np.stack(np.divmod(chosen, slot.width), axis=1) + 0.5
            places["at"] = at / (slot.height, slot.width)
            places["patch"] = (self._patch_size or finest) / finest
        return found

    def _refusal(self, problem: str) -> BadValueError:
        return BadValueError(
            f"favour_rare names the field of the labels, but {self._field!r} {problem}."
        ).at(None, "favour_rare")
