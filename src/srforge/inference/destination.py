"""Where results go, which is never where an input lies."""

import mimetypes
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from srforge.dataset.sources.finding import Files
from srforge.errors import BadFileError, BadValueError, check_whole, one_of
from srforge.files import SUFFIXES, is_image, sidecars
from srforge.files.overwrite import InputFiles, is_foreign
from srforge.inference.samples import TWIN


class Destination:
    """A folder, or the file of a single result.

    Attributes:
        suffix: That of every result, if the user has chosen a format.
        quality: From 1 to 100, for a format that changes pixels.
        cog: Whether results are Cloud Optimized GeoTIFFs.
    """

    def __init__(
        self,
        path: Path,
        samples: Mapping[str, Files],
        single: bool,
        format: str | None = None,
        quality: int | None = None,
        cog: bool = False,
    ) -> None:
        self._path, self._samples, self._single = path, samples, single
        kind = mimetypes.guess_type(path.name)[0] or ""
        an_image = (is_image(path) or kind.startswith("image/")) and not path.is_dir()
        self._is_file = single and an_image
        inputs = [p for sample in samples.values() for frames in sample.values() for p in frames]
        self._inputs, self.sample_count = InputFiles(inputs), len(samples)
        self._claims: dict[str, list[tuple[Path, str]]] = {}
        if an_image and path.suffix.lower() not in SUFFIXES:
            raise BadFileError(
                f"Cannot write {path}. Name a folder, or one of {', '.join(SUFFIXES)}."
            )
        if self._is_file:
            self._inputs.refuse(path)
        elif path.is_file() or an_image:
            raise BadFileError(f"The results need a folder, but {path} names a file.")
        elif path in InputFiles({each.parent for each in inputs}):
            raise BadFileError(
                f"{path} holds the inputs, which the results could replace. Name another folder."
            )
        self.folder = path.parent if self._is_file else path
        self.suffix, self.quality = self._chosen_suffix(format, quality), quality
        self.cog = cog
        if cog and not SUFFIXES[self.suffix or ".tif"].write_placed:
            raise BadValueError(f"A Cloud Optimized GeoTIFF is no {self.suffix} file. Use .tif.")
        self.suffix = self.suffix or (".tif" if cog else None)

    def recipe(self, sample_has_bands: bool) -> object:
        """All that decides how results are written, and where in the folder."""
        name = self._path.name if self._is_file else None
        return name, self._single and sample_has_bands, self.suffix, self.quality, self.cog

    def path(self, sample: str, band: tuple[str, ...], suffix: str) -> Path:
        """The file of a result that `suffix` would hold exactly."""
        if band and self._is_file:
            raise BadFileError(
                f"The model gives a file for each band, so name a folder, not {self._path}."
            )
        if band and Path(band[0]).name != band[0]:
            raise BadFileError(f"The band {band[0]!r} cannot be the name of a file.")
        folder = self._path / sample if band and not self._single else self._path
        name = f"{band[0] if band else sample.partition(TWIN)[0]}{self.suffix or suffix}"
        path = folder if self._is_file else folder / name
        self._inputs.refuse(path)
        return path

    def claim(self, path: Path, sample: str) -> None:
        """Refuse a second sample's result under one name."""
        claims = self._claims.setdefault(_folded(str(path)), [])
        for other, owner in claims:
            if owner != sample and _is_one_file(path, other):
                first, second = (next(iter(self._samples[s].values()))[0] for s in (owner, sample))
                message = f"{second} and {first} would both be saved as {path}. Rename one."
                raise BadFileError(message)
        claims.append((path, sample))

    def namesakes(self) -> list[list[str]]:
        """The samples, in groups of those whose results could be one file."""
        groups: dict[str, list[str]] = {}
        for sample in self._samples:
            groups.setdefault(_folded(sample.partition(TWIN)[0]), []).append(sample)
        return list(groups.values())

    def may_clash(self, sample: str, overwrite: bool) -> bool:
        """Whether something that must stay has a name that the sample's results could get."""
        own = (p.suffix for frames in self._samples[sample].values() for p in frames)
        suffixes = {self.suffix} if self.suffix else {".png", ".tif", *own}
        results = [self._path / f"{sample.partition(TWIN)[0]}{suffix}" for suffix in suffixes]
        paths = [*results, *(sidecar for path in results for sidecar in sidecars(path))]
        if os.path.isdir(folder := self._path / sample):  # noqa: PTH112 (it never raises)
            paths += [path for path in folder.iterdir() if suffixes.intersection(path.suffixes)]
        return any(
            path in self._inputs or path.is_dir() or (not overwrite and is_foreign(path))
            for path in paths
            if os.path.lexists(path)
        )

    def _chosen_suffix(self, format: str | None, quality: int | None) -> str | None:
        suffix = self._path.suffix.lower() if self._is_file else None
        if format is not None:
            name = str(format).lower().removeprefix(".")
            one_of("predict", "format", name, [each[1:] for each in SUFFIXES])
            if suffix and SUFFIXES[suffix] is not SUFFIXES[f".{name}"]:
                raise BadValueError(f"{self._path} is not a {name} file. Leave the format out.")
            suffix = f".{name}"
        if quality is not None:
            check_whole("predict", "quality", quality, 1, 100)
            if not suffix or not SUFFIXES[suffix].has_quality:
                lossy = dict.fromkeys(f.suffixes[0][1:] for f in SUFFIXES.values() if f.has_quality)
                raise BadValueError(
                    f"Results are saved without loss, so a quality needs --format "
                    f"{' or '.join(lossy)}."
                )
        return suffix


def _folded(name: str) -> str:
    """Many disks do not tell letter case apart, or the two ways to write an accent."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_one_file(path: Path, other: Path) -> bool:
    first, second = (unicodedata.normalize("NFC", str(each)) for each in (path, other))
    return first == second or (path.exists() and other.exists() and path.samefile(other))
