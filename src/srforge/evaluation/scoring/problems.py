"""Everything that is wrong with the files, in one error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from srforge import files
from srforge.data.colours import unlike_palettes
from srforge.dataset.threads import read_ahead
from srforge.errors import BadFileError
from srforge.evaluation.scoring.listing import GIVEN, LR, MASK, TARGET, Sample
from srforge.evaluation.scoring.stored import SampleReader
from srforge.files.geo.overlap import FootprintError

_MISFITS_LISTED = 20


def check_headers(
    samples: Sequence[Sample],
    slack: int | None,
    reader: SampleReader,
    read: Callable[[Sample], object],
    numbered: bool,
) -> None:
    """Refuse, before anything is scored, what the headers show to be unreadable or of a wrong size.

    A target may be `slack` pixels larger than its prediction. With None, sizes are not compared.
    With `numbered`, the numbers of a palette are taken for classes.
    """
    unreadable, misfits, fitting = False, [], []
    reader.alone = files.are_alone(p for s in samples for each in s.values() for p in each.values())
    targets, predictions = list[files.ImageInfo](), list[files.ImageInfo]()
    for sample in samples:
        try:
            headers = list(map(reader.headers, sample.values()))
            targets += [infos[TARGET] for infos in headers]
            predictions += [i for infos in headers for k, i in infos.items() if k not in GIVEN]
            found = [misfit for infos in headers for misfit in _misfits(infos, reader.scale, slack)]
        except FootprintError as error:
            found = [str(error)]
        except BadFileError:
            unreadable, found = True, []
        misfits += found
        fitting += [] if found else [sample]
    misfits += [problem for _, problem in unlike_palettes(targets + predictions) if numbered]
    if len(misfits) > _MISFITS_LISTED:
        misfits[_MISFITS_LISTED:] = [f"{len(misfits) - _MISFITS_LISTED} more files do not fit."]
    if unreadable or misfits:
        raise together([*problems_of(fitting, read), *misfits])
    with suppress(BadFileError):  # Scoring meets it again, and lists all such files.
        reader.settle_alpha(targets)


def problems_of(samples: Sequence[Sample], read: Callable[[Sample], object]) -> Iterator[str]:
    """What reading each sample runs into. Damage to the pixels shows only in decoding them."""

    def of_sample(sample: Sample) -> list[str]:
        if not (found := _failure(read, sample)):
            return []
        paths = [path for each in sample.values() for path in each.values()]
        return [problem for path in paths for problem in _failure(files.read_image, path)] + found

    for problems in read_ahead(of_sample, samples):
        yield from problems


def together(problems: Iterable[str]) -> BadFileError:
    listed = list(dict.fromkeys(problems))
    heading = ["The files cannot be scored:"] * (len(listed) > 1)
    return BadFileError("\n  ".join([*heading, *listed]))


def _failure(read: Callable[..., object], source: Sample | Path) -> list[str]:
    try:
        read(source)
    except BadFileError as error:
        return [str(error)]
    return []


def _misfits(
    infos: dict[str, files.ImageInfo], scale: int | None, slack: int | None
) -> Iterator[str]:
    target = infos.pop(TARGET)
    for key, info in infos.items():
        allowed = 0 if key == MASK else slack
        factor = max(scale or target.height // info.height, 1) if key == LR else 1
        excess = target.height - factor * info.height, target.width - factor * info.width
        if allowed is not None and not all(0 <= pixels <= allowed for pixels in excess):
            yield (
                f"Cannot score {info.path} against {target.path}: it is {info.width}×{info.height}"
                f"{f', enlarged {factor} times,' * (key == LR)} and the target "
                f"{target.width}×{target.height}. Check the scale and the pairing."
            )
