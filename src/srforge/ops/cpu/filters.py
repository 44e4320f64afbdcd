"""Separable filters that take an image row by row.

A row is filtered horizontally into a ring of the last rows, and the ring vertically. The result
replaces the row: it belongs to the windows that end with that row and start in each column.
"""

from srforge.ops.cpu import simd
from srforge.ops.cpu.compiling import inline
from srforge.ops.cpu.simd import LANES, Pointer, advance, load, store

Taps = tuple[float, ...]


@inline
def _older(ring: Pointer, pitch: int, newest: int, age: int, size: int) -> Pointer:
    """The row of a ring that came `age` rows before the one in slot `newest`."""
    return advance(ring, (newest - age + (size if newest < age else 0)) * pitch)


@inline
def blur(
    row: Pointer, length: int, ring: Pointer, pitch: int, newest: int, complete: bool, taps: Taps
) -> None:
    """The filter with these symmetric taps. Until windows are `complete`, only the ring is fed."""
    size, middle = len(taps), len(taps) // 2
    for j in range(0, length, LANES):
        across = load(row, j + middle) * taps[middle]
        for k in range(middle):
            across += (load(row, j + k) + load(row, j + size - 1 - k)) * taps[k]
        store(_older(ring, pitch, newest, 0, size), j, across)
        if complete:
            down = load(_older(ring, pitch, newest, middle, size), j) * taps[middle]
            for age in range(1, middle):
                late = load(_older(ring, pitch, newest, age, size), j)
                down += (late + load(_older(ring, pitch, newest, size - 1 - age, size), j)) * taps[
                    age
                ]
            first = load(_older(ring, pitch, newest, size - 1, size), j)
            store(row, j, down + (across + first) * taps[0])


@inline
def erode(
    row: Pointer, length: int, ring: Pointer, pitch: int, newest: int, size: int, binary: bool
) -> None:
    """The minimum of each window. The ring must start at 0."""
    for j in range(0, length, LANES):
        across = load(row, j)
        for k in range(1, size):
            across = simd.minimum(across, load(row, j + k))
        if binary:  # Then it is enough to count the valid rows since the last masked one.
            run = (load(ring, j) + 1) * across
            store(ring, j, run)
            store(row, j, simd.where(run >= size, 1, 0))
            continue
        store(ring, newest * pitch + j, across)
        for slot in range(size):
            across = simd.minimum(across, load(ring, slot * pitch + j))
        store(row, j, across)
