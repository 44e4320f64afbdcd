"""Keep exact matches, whose PSNR is a stand-in for infinity, from deciding a comparison."""

from collections.abc import Mapping, Sequence

import numpy as np

_ROUNDING = 1e-3


class Capped:
    """One metric's scores, `[images, bands]` for each method and seed, and which are at its cap.

    All methods are compared on the images that none of them matches exactly. Where those are less
    than half, each pair is compared on its own, so that one method cannot take the others' images.
    A method that is exact throughout takes none.
    """

    def __init__(
        self, scores: Mapping[str, Sequence[np.ma.MaskedArray]], sign: int, cap: float
    ) -> None:
        stacks = {method: np.ma.stack(seeds) for method, seeds in scores.items()}
        self.cap, self._seeds = cap, {method: each.filled(0) for method, each in stacks.items()}
        self.scores = {method: each.mean(0) for method, each in self._seeds.items()}
        self.valid = {method: ~np.ma.getmaskarray(each).any(0) for method, each in stacks.items()}
        self.hits = {
            method: self.valid[method] & (sign * each <= sign * cap + _ROUNDING).any(0)
            for method, each in self._seeds.items()
        }
        self._rivals = [each for each in scores if self._below(each).any()] or list(scores)
        scored = np.all(list(self.valid.values()), 0)
        self._common = bool(2 * self._below(*self._rivals).sum() >= scored.sum())

    def count(self, method: str) -> int:
        """How many of its images are at the cap, in any band."""
        return int(self.hits[method].any(1).sum()) if method in self.hits else 0

    def kept(self, *methods: str) -> np.ndarray:
        """Where these methods are compared."""
        return self._below(*methods, *self._rivals * self._common)

    def means(self, method: str, kept: np.ndarray) -> list[float]:
        """Each seed's mean where `kept` is true, taken by band first as a summary is."""
        bands = [
            s[k].mean(0) for s, k in zip(self._seeds[method].T, kept.T, strict=True) if k.any()
        ]
        return np.mean(bands, 0).tolist() if bands else []

    def rests(self, method: str) -> list[float]:
        """Those on the images that decide the whole ranking; none if no one set does."""
        if method not in self.scores or not (self._common or len(self._rivals) <= 2):
            return []
        return self.means(method, self._below(*self._rivals))

    @property
    def ranks_on_rest(self) -> bool:
        """Whether one set of images without exact matches decides the whole ranking."""
        return bool(self.rests(next(iter(self.scores))))

    def rest(self, method: str) -> float | None:
        return float(np.mean(rests)) if (rests := self.rests(method)) else None

    def _below(self, *methods: str) -> np.ndarray:
        return np.all([self.valid[method] & ~self.hits[method] for method in methods], 0)
