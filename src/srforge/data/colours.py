"""Labels that are colours: the table of classes as people write it, and the way to numbers."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from srforge.errors import BadFileError, BadValueError
from srforge.files import ImageInfo

Classes = Mapping[str, Any] | Sequence[str] | None
"""The colour of each class, or only the names, in order."""
Ignored = bool | str | Sequence[Any]
"""Colours that are no class, or True for all that the table lacks."""

IGNORED = 255
_UNKNOWN = 254
_GREY = 0x010101


class ColourTable(NamedTuple):
    """The colour of each class as `0xRRGGBB`, and the colours that are read as `IGNORED`."""

    colours: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    ignores_others: bool = False

    @property
    def palette(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(colour.to_bytes(3)) for colour in self.colours)

    @property
    def is_grey(self) -> bool:
        return not any(colour % _GREY for colour in self.colours)

    def classify(self, pixels: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
        """The class of each pixel of `[H, W, 3]` colours, or of `[H, W, 1]` class numbers.

        Where all the classes are grey, so are the values of one channel.
        """
        if coloured := pixels.shape[2] == 3:
            values = pixels[..., 0].astype(np.int32) << 16
            values |= pixels[..., 1].astype(np.int32) << 8
            values |= pixels[..., 2]
            labels = _lookup(self).take(values)
        else:
            values, lookup = pixels[..., 0], _lookup(self)[::_GREY].copy()
            if lookup[IGNORED] == _UNKNOWN:
                lookup[IGNORED] = IGNORED
            if not self.is_grey:
                lookup[: len(self.colours)] = range(len(self.colours))
            inside = (values >= 0) & (values <= 255) & (values == values.round())
            labels = np.where(inside, lookup[np.where(inside, values, 0).astype(np.intp)], _UNKNOWN)
        if valid is not None:
            labels[~valid] = IGNORED
        if (unknown := labels == _UNKNOWN).any():
            if not self.ignores_others:
                raise _unknown(values[unknown], coloured)
            labels[unknown] = IGNORED
        return labels


@lru_cache(2)
def _lookup(table: ColourTable) -> np.ndarray:
    lookup = np.full(1 << 24, _UNKNOWN, np.uint8)
    lookup[list(table.ignored)] = IGNORED
    lookup[list(table.colours)] = range(len(table.colours))
    return lookup


def _unknown(values: np.ndarray, coloured: bool) -> BadFileError:
    found, counts = np.unique(values, return_counts=True)
    name = "#{:06X}" if coloured else "the value {}"
    listed = [f"{counts[i]:,} of {name.format(found[i])}" for i in np.argsort(-counts)[:5]]
    more = f" and {len(found) - 5:,} more colours, as smoothed edges leave" * (len(found) > 5)
    return BadFileError(
        f"it has pixels that are no class: {', '.join(listed)}{more}. Add them to the classes, or "
        "leave them out with ignore_colours (--ignore-colours for score)."
    )


def class_table(classes: Classes, ignored: Ignored) -> tuple[tuple[str, ...], ColourTable | None]:
    """The names of the classes and, if they have colours, their table.

    >>> names, table = class_table({"land": "8429F6", "water": [226, 169, 41]}, False)
    >>> names, table.palette
    (('land', 'water'), ((132, 41, 246), (226, 169, 41)))
    """
    names = tuple(map(str, classes)) if isinstance(classes, Mapping) or _is_list(classes) else ()
    most = _UNKNOWN if isinstance(classes, Mapping) else len(names)
    if classes is not None and not 2 <= len({*names}) == len(names) <= most:
        raise BadValueError(
            f"classes takes from 2 to {_UNKNOWN} different names, each with its colour, as in "
            f"{{land: 8429F6, water: [226, 169, 41]}}, not {classes!r:.200}."
        ).at(None, "params.classes")
    if not isinstance(classes, Mapping):
        if ignored:
            raise BadValueError(
                "Colours can be ignored only beside classes that have colours. Give each its own."
            ).at(None, "params.ignore_colours")
        return names, None
    colours = [_colour(given, f"classes.{name}") for name, given in classes.items()]
    listed: Any = [] if isinstance(ignored, bool | None) else ignored
    if not _is_list(listed) or _is_triple(listed):
        listed = [listed]
    left_out = [_colour(given, "ignore_colours") for given in listed]
    owners: dict[int, str] = {}
    for colour, name in zip(colours + left_out, [*names, *["ignored"] * len(listed)], strict=True):
        if owners.setdefault(colour, name) != name:
            raise BadValueError(
                f"#{colour:06X} cannot be both {owners[colour]} and {name}. Change one."
            ).at(None, "params.classes")
    return names, ColourTable(tuple(colours), tuple(left_out), ignored is True)


def _is_list(given: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(given, Sequence) and not isinstance(given, str)


def _is_triple(given: Any) -> bool:
    listed = isinstance(given, Sequence | np.ndarray) and len(given) == 3
    return listed and all(isinstance(n, int | np.integer) and 0 <= n <= 255 for n in given)


def _colour(given: Any, option: str) -> int:
    from PIL import ImageColor

    # YAML makes a number of 123456, whose digits are still there, and of 00E676, whose are not.
    text = "000000" if type(given) is int and not given else str(given).strip()
    if digits := re.fullmatch(r"(?:#|0x)?([0-9a-f]{6})", text, re.IGNORECASE):
        return int(digits[1], 16)
    rgb = given
    if re.fullmatch(r"[(\[]?\s*\d+([,;\s]+\d+){2}\s*[)\]]?", text):
        rgb = list(map(int, re.findall(r"\d+", text)))
    elif isinstance(given, str):
        with suppress(ValueError):
            rgb = ImageColor.getrgb(text)[:3]
    if _is_triple(rgb):
        return int.from_bytes(bytes(map(int, rgb)))
    problem = f"{given!r:.100} is no colour."
    if given is None:
        problem = "This colour is missing: in YAML, # starts a comment unless it is in quotes."
    elif isinstance(given, float):
        problem = "YAML reads a colour such as 00E676 as a number, unless it is in quotes."
    raise BadValueError(f"{problem} Write one as '#8429F6', '8429F6' or [132, 41, 246].").at(
        None, f"params.{option}"
    )


def unlike_palettes(infos: Sequence[ImageInfo]) -> Iterator[tuple[int, str]]:
    """The first label file that numbers a colour otherwise than one before it, and the reason."""
    seen: dict[bytes, tuple[int, ImageInfo]] = {}
    distinct = {i.palette: (at, i) for at, i in reversed(list(enumerate(infos))) if i.palette}
    for position, info in sorted(distinct.values()):
        colours = [info.palette[at : at + 3] for at in range(0, len(info.palette), 3)]
        counts = Counter(colours)
        # Palettes are padded, with one colour at the end or with many that are the same.
        for number, colour in enumerate(colours[: max(2, len(colours) - 1)]):
            if counts[colour] == 1 and seen.setdefault(colour, (number, info))[0] != number:
                earlier, other = seen[colour]
                problem = (
                    f"#{colour.hex().upper()} is number {number} in the palette of {info.path}, "
                    f"but {earlier} in that of {other.path}, so these numbers are no classes. "
                    "Give the colour of each class in classes."
                )
                yield position, problem
                return
