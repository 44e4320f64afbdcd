"""`RegisterFrames`: align the frames of a stack."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from srforge.data import Entry
from srforge.errors import BadValueError, check_whole
from srforge.ops.resize import filtered, lanczos_taps
from srforge.transform.base import EntryTransform, Link
from srforge.transform.registration import LOBES, blurred, find_shifts, moved

__all__ = ["RegisterFrames"]

KERNELS = "shift_kernels"
_LARGEST_SHIFT = 256


class RegisterFrames(EntryTransform):
    """Align the frames of a `[C, T, H, W]` stack to a fraction of a pixel, and their masks too.

    It adds the field `shift_kernels`, `[1, T, 3, 3]`. The centre of mass of each kernel is the
    fraction of a pixel by which its frame was resampled, so a flip or a turn keeps it right.
    A frame that matches no other stays where it is.

    Args:
        frames: The stack's field.
        masks: The field that is non-zero where a frame is clear, or None.
        reference: The index of a frame that stays in place. By default, their median place does.
        max_shift: The largest distance between two frames, in pixels along each axis.
        subpixel: False moves frames by whole pixels only.
        alphas: The field that marks padding with 0, if the entry has it.
    """

    random = False
    role = "prepare"
    keeps_units = True
    traceable = False

    def __init__(
        self,
        frames: str = "lrs",
        masks: str | None = "qms",
        reference: int | None = None,
        max_shift: int = 16,
        subpixel: bool = True,
        alphas: str = "alphas",
    ) -> None:
        check_whole("RegisterFrames", "max_shift", max_shift, 0, _LARGEST_SHIFT)
        if reference is not None:
            check_whole("RegisterFrames", "reference", reference, 0)
        self.frames, self.masks, self.alphas = frames, masks, alphas
        self.reference, self.max_shift, self.subpixel = reference, max_shift, subpixel

    def links(self) -> list[Link]:
        reads = [self.frames] if self.masks is None else [self.frames, self.masks]
        in_place = [Link(field, tuple(sorted(reads, key=field.__ne__))) for field in reads]
        return [*in_place, Link(KERNELS, tuple(reads))]

    def transform(self, entry: Entry) -> Entry:
        stack = entry.get(self.frames)
        self._require(
            isinstance(stack, Tensor) and stack.ndim in (4, 5) and stack.is_floating_point(),
            "frames",
            "a field with one stack of floats, [C, T, H, W] (StackBands joins a dict of bands)",
        )
        masks = [name for name in (self.masks, f"{self.frames}_mask") if name and name in entry]
        fits = (self.masks is None or self.masks in masks) and all(
            _fits(entry[name], entry[self.frames]) for name in masks
        )
        self._require(fits, "masks", "null, or a field with a mask of its size for each frame")
        fields = {name: entry[name] for name in (self.frames, *masks, self.alphas) if name in entry}
        if entry[self.frames].ndim == 4:
            return Entry(entry | self._registered(fields, masks))
        samples = zip(*fields.values(), strict=True)
        done = [self._registered(dict(zip(fields, each, strict=True)), masks) for each in samples]
        return Entry(entry | {name: torch.stack([each[name] for each in done]) for name in done[0]})

    def _registered(self, fields: Mapping[str, Tensor], masks: list[str]) -> dict[str, Tensor]:
        stack = fields[self.frames]
        real = torch.ones(stack.shape[1], dtype=torch.bool, device=stack.device)
        if self.alphas in fields:
            real = fields[self.alphas] != 0
        frames = stack.transpose(0, 1)[real]
        clear = frames.isfinite()
        for name in masks:
            clear &= fields[name].transpose(0, 1)[real] != 0
        shifts = find_shifts(frames, clear, self.max_shift)
        if self.reference is not None:
            if self.reference >= len(frames):
                raise BadValueError(
                    f"RegisterFrames has the reference {self.reference}, but a stack has only "
                    f"{len(frames)} frame(s), counted from 0."
                ).at(self, "params.reference")
            shifts = shifts - shifts[self.reference].nan_to_num()
        whole = shifts.nan_to_num().round()
        fraction = (shifts.nan_to_num() - whole) * self.subpixel
        frames = moved(frames, whole, "replicate")
        if self.subpixel:
            frames = _resampled(frames, moved(clear, whole), fraction)
        results = {name: moved(fields[name].transpose(0, 1)[real], whole) for name in masks}
        results[self.frames] = frames
        taps = (1 - (torch.arange(-1, 2, device=stack.device) - fraction[..., None]).abs()).relu()
        results[KERNELS] = (taps[:, 0, :, None] * taps[:, 1, None])[:, None]
        for name, result in results.items():
            padded = result.new_zeros(len(real), *result.shape[1:])
            results[name] = padded.index_put((real,), result).transpose(0, 1)
        return results


def _fits(mask: Any, stack: Tensor) -> bool:
    shapes = stack.shape, (*stack.shape[:-4], 1, *stack.shape[-3:])
    return isinstance(mask, Tensor) and mask.shape in shapes


def _resampled(frames: Tensor, clear: Tensor, shifts: Tensor) -> Tensor:
    """Frames moved back by less than a pixel. What is not clear stays, and reaches nothing else."""
    values, weights = frames.nan_to_num(0, 0, 0) * clear, clear.to(frames)
    with torch.autocast(frames.device.type, enabled=False):
        filled = values.lerp(blurred(values, weights)[0], 1 - weights)
    return torch.where(clear, filtered(filled, lanczos_taps(shifts, LOBES).to(frames)), frames)
