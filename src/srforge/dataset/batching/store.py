"""Decoded samples, kept in their stored types: in memory, on a GPU, or in a mapped file."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from srforge.dataset.staged import Coding, Staged, dotted, leaves, nested
from srforge.transform.pictures import is_kernel

# Indexing lacks the wider unsigned types, and only their bits have to move.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_GPU_SHARE = 0.3  # Of the memory that was free at the network's peak.


class Block:
    """Bytes that hold images. `data` is `on_host`, or its copy on a GPU."""

    def __init__(self, data: Tensor) -> None:
        self.data = self.on_host = data
        self.used = 0

    def release(self) -> None:
        """Give back the memory that reading has taken, if this is a mapped file."""


@dataclass(frozen=True, slots=True)
class Arena:
    """A block seen as pixels of one form, so that one gather cuts any patches of such images."""

    block: Block
    dtype: torch.dtype
    depth: tuple[int, ...]
    coding: Coding

    @property
    def pixels(self) -> Tensor:
        """`[pixels, values per pixel]`."""
        data, size = self.block.data, self.dtype.itemsize * math.prod(self.depth)
        rows = data.as_strided((data.shape[0] // size, size), (size, 1))
        return rows.view(_SIGNED.get(self.dtype, self.dtype))

    def images(self, pixels: Tensor, *sizes: int) -> Tensor:
        """Rows of `pixels` as images of `(height, width)` or `(count, height, width)`."""
        shaped = pixels.view(self.dtype).view(*sizes, *self.depth)
        return shaped.movedim((len(sizes) - 2, len(sizes) - 1), (-2, -1))


@dataclass(frozen=True, slots=True)
class Slot:
    """Where an image lies in an arena."""

    arena: Arena
    start: int
    height: int
    width: int

    def rows(self, first: int, last: int) -> Tensor:
        """The pixels of some rows, as the arena has them."""
        return self.arena.pixels[self.start + first * self.width : self.start + last * self.width]

    def view(self) -> Tensor:
        """The stored image, without a copy."""
        return self.arena.images(self.rows(0, self.height), self.height, self.width)


class _Image(NamedTuple):
    form: tuple[torch.dtype, tuple[int, ...], Coding]  # That of its arena.
    pixel_bytes: int
    offset: int
    height: int
    width: int


class Packing(NamedTuple):
    """A sample without its pixels, which take `size` bytes from any multiple of `alignment` on."""

    sample: Staged
    size: int
    alignment: int

    def at(self, block: Block, start: int) -> Staged:
        """The sample with a `Slot` for each image, given where its bytes are."""

        def slot(value: Any) -> Any:
            if not isinstance(value, _Image):
                return value
            first = (start + value.offset) // value.pixel_bytes
            return Slot(Arena(block, *value.form), first, value.height, value.width)

        entry = nested((key, slot(value)) for key, value in leaves(self.sample.entry))
        return replace(self.sample, entry=entry)


def packed(staged: Staged) -> tuple[Packing, Tensor]:
    """A sample, and the bytes of its images: one after another, each pixel after pixel."""
    values, images, size, alignment = dict(leaves(staged.entry)), {}, 0, 1
    for key, value in values.items():
        if isinstance(value, Tensor) and value.ndim >= 2 and value.numel():
            coding = staged.codings.get(key, Coding(value.dtype))
            if is_kernel(dotted(key)):
                values[key] = coding.decode(value)
                continue
            *depth, height, width = value.shape
            form, each = (value.dtype, tuple(depth), coding), value.itemsize * math.prod(depth)
            size += -size % each
            images[key], values[key] = value, _Image(form, each, size, height, width)
            size, alignment = size + value.nbytes, math.lcm(alignment, each)
    codings = {key: c for key, c in staged.codings.items() if not is_kernel(dotted(key))}
    sample = replace(staged, entry=nested(values.items()), codings=codings)
    packing, data = Packing(sample, size, alignment), torch.from_numpy(np.zeros(size, np.uint8))
    for key, slot in leaves(packing.at(Block(data), 0).entry):
        if key in images:
            slot.view().copy_(images[key].detach())
    return packing, data


def slots(sample: Staged) -> Iterator[Slot]:
    return (value for _, value in leaves(sample.entry) if isinstance(value, Slot))


def viewed(sample: Staged) -> Staged:
    """A sample with views in place of its slots."""
    views = ((k, v.view() if isinstance(v, Slot) else v) for k, v in leaves(sample.entry))
    return replace(sample, entry=nested(views))


class Store:
    """Samples to cut patches from, with a `Slot` for each image: a whole set, or a batch's."""

    def __init__(self, samples: Iterable[Staged]) -> None:
        self.samples, self.on_gpu = list(samples), False
        self._blocks = {slot.arena.block for sample in self.samples for slot in slots(sample)}

    @property
    def size(self) -> int:
        """The bytes that a GPU would have to hold."""
        return sum(block.used for block in self._blocks)

    def staged(self, index: int) -> Staged:
        """A sample whose images are views of the store."""
        return viewed(self.samples[index])

    def shortest_side(self, index: int) -> int:
        """The shorter side of a sample's finest image."""
        return max((min(s.height, s.width) for s in slots(self.samples[index])), default=0)

    def move(self, device: torch.device) -> None:
        """Move the images to a GPU if they fit beside the most that this process has used there."""
        if device.type != "cuda":
            return
        given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        if self.size > _GPU_SHARE * (torch.cuda.mem_get_info(device)[0] - given_back):
            return
        self.on_gpu = True
        try:
            for block in self._blocks:
                block.data = block.on_host[: block.used].to(device)
                block.release()
        except torch.OutOfMemoryError:
            self.move_to_host()

    def move_to_host(self) -> bool:
        """Drop the copy on the GPU. False if there was none."""
        for block in self._blocks:
            block.data = block.on_host
        moved, self.on_gpu = self.on_gpu, False
        return moved

    def release(self) -> None:
        """Keep the resident memory of a mapped store from growing as it is read."""
        for block in self._blocks:
            block.release()
