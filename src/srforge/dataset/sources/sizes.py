"""The samples whose files have sizes that do not fit each other."""

from collections import Counter
from collections.abc import Iterator, Mapping

from srforge.dataset.staged import Key, dotted
from srforge.errors import BadFileError, UserError
from srforge.files import ImageInfo
from srforge.transform.geometry import grid_of
from srforge.transform.pictures import is_kernel

Headers = dict[Key, list[ImageInfo]]
Misfits = Iterator[tuple[int, BadFileError]]  # Each with the index of its sample.


def unlike_sizes(headers: dict[int, Headers], prescribed: Mapping[Key, int]) -> Misfits:
    """Each sample's fields must have the resolutions, relative to each other, that most do."""
    keys = next(iter(headers.values()), ())
    if not (names := {k: dotted(k) for k in keys if not is_kernel(dotted(k))}):
        return
    shapes = {
        i: tuple([(name, (at[k][0].height, at[k][0].width)) for k, name in names.items()])
        for i, at in headers.items()
    }
    ratios, votes = {}, Counter[tuple[tuple[str, int], ...]]()
    for shape, count in Counter(shapes.values()).items():
        ratios[shape] = fit = _ratios(dict(shape))
        if fit and _agrees(dict(fit), prescribed):
            votes[fit] += count
    usual = votes.most_common(1)[0][0] if votes else None
    expected = dict(usual or ((dotted(key), ratio) for key, ratio in prescribed.items()))
    for index, found in headers.items():
        if usual is None or ratios[shapes[index]] != usual:
            yield index, _misfit({key: found[key] for key in names}, expected)


def unlike_frames(headers: dict[int, Headers]) -> Misfits:
    for index, found in headers.items():
        for first, *frames in found.values():
            for frame in frames:
                if (frame.height, frame.width) != (first.height, first.width):
                    remedy = "The frames of a stack must have one size: crop or remove it."
                    yield index, BadFileError(f"{_sized(frame)}, but {_sized(first)}. {remedy}")


def _ratios(sizes: dict[str, tuple[int, int]]) -> tuple[tuple[str, int], ...] | None:
    try:
        return tuple(grid_of(sizes).ratios.items())
    except UserError:
        return None


def _agrees(ratios: dict[str, int], prescribed: Mapping[Key, int]) -> bool:
    return len({ratios[dotted(key)] / ratio for key, ratio in prescribed.items()}) <= 1


def _misfit(found: Headers, expected: dict[str, int]) -> BadFileError:
    infos = {dotted(key): frames[0] for key, frames in found.items()}
    finest = max(expected, key=expected.__getitem__, default=None)
    for name, ratio in expected.items():
        assert finest is not None
        large, info = infos[finest], infos[name]
        height, width = (side // expected[finest] * ratio for side in (large.height, large.width))
        if name != finest and (info.height, info.width) != (height, width):
            return BadFileError(
                f"{_sized(info)}, but {_sized(large)}, so at a scale of "
                f"{expected[finest] / ratio:g} it should be {width}×{height}. Replace the file, or "
                "check that the folders and the scale belong together."
            )
    return BadFileError(
        f"The sizes of these files are not in one ratio: {'; '.join(map(_sized, infos.values()))}. "
        "Crop or replace the one that does not fit."
    )


def _sized(info: ImageInfo) -> str:
    return f"{info.path} is {info.width}×{info.height}"
