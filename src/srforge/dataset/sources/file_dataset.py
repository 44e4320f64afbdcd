"""What the datasets that read image files share."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from srforge.data import Entry, FieldSpec
from srforge.dataset.base import Dataset, Transforms
from srforge.dataset.sources.finding import Files
from srforge.dataset.sources.header_scan import HeaderScan
from srforge.dataset.sources.reading import Read, companions, open_field, read_field, staged_sample
from srforge.dataset.sources.units import settled_units
from srforge.dataset.sources.windows import Region, Windows
from srforge.dataset.staged import Key, Staged
from srforge.errors import UserError
from srforge.files import Box, Units, full_scale
from srforge.progress import with_progress
from srforge.transform.lineage import declared
from srforge.transform.pictures import trimmed


class FileDataset(Dataset):
    """Named samples with one file, or a stack of frames, for each field or band.

    `options` say what the user asks of each field, and the files' headers give the rest.
    """

    random = False
    _not_in_key = Dataset._not_in_key | {"names", "files", "_windows", "_header_scan", "_specs"}

    def __init__(
        self,
        samples: Mapping[str, Files],
        options: Mapping[str, FieldSpec],
        aligned: bool,
        transforms: Transforms,
        cache_dir: str | Path | None,
        region: Region | None = None,
    ) -> None:
        super().__init__(transforms, cache_dir)
        self.names, self.files, self._windows = list[str](), list[Files](), list[Windows]()
        region = region or Region()
        for scene, files in with_progress(samples.items(), "Measuring scenes", len(samples)):
            parts = region.windows(scene, files, options)
            self.names += parts
            self.files += [files] * len(parts)
            self._windows += parts.values()
        self._options = options
        self.aligned = aligned
        self._frames = max(len(paths) for files in self.files for paths in files.values())

    def __len__(self) -> int:
        return len(self.names)

    def load(self, index: int) -> Entry:
        return self._read(index).decoded()

    def _start(self, index: int) -> Staged:
        return self._read(index)

    def _read(self, index: int) -> Staged:
        for problem in self._problems_at(index):
            raise problem
        scan = self._header_scan
        specs, windows = scan.specs, scan.windows[index]
        reads: dict[Key, list[Read]] = {key: [] for key in self.files[index]}
        for key, paths in self.files[index].items():
            for path in paths:
                window = windows.get(path) if windows else None
                with open_field(path, specs[key], window, scan.alone) as image:
                    reads[key].append(read_field(image, specs[key]))
        staged = staged_sample(self.names[index], reads, specs, self._frames)
        return Staged(trimmed(staged.entry), staged.codings) if self.aligned else staged

    def _prescribed_ratios(self) -> dict[Key, int]:
        return {}

    @cached_property
    def _header_scan(self) -> HeaderScan:
        ratios = self._prescribed_ratios() if self.aligned else None
        steps = map(declared, self.transforms)
        rescaled = any(not s.keeps_units and s.role in (None, "prepare") for s in steps)
        return HeaderScan(self.files, self._windows, self._options, ratios, rescaled)

    def _problems_at(self, index: int) -> Sequence[UserError]:
        # Copies, since callers add their own context to an error.
        return [copy(problem).at(self) for problem in self._header_scan.problems.get(index, ())]

    def _shorter_side(self, index: int) -> int:
        headers = self._header_scan.headers.get(index, {}).values()
        return max((min(first.height, first.width) for first, *_ in headers), default=0)

    def sources(self, index: int) -> list[Path]:
        return [path for paths in self.files[index].values() for path in paths]

    def window(self, index: int) -> Box | None:
        """The part of its first file that a sample is, if the options have cut one."""
        return self._windows[index].get(self.sources(index)[0])

    def _identity(self, index: int) -> object:
        # Channels and masks depend on the other files of the dataset as well.
        scan, files = self._header_scan, self.files[index]
        shared = [(s.channels, s.frames, s.nodata) for s in scan.specs.values()]
        beside = [companions(path, self._options[key[0]]) for key in files for path in files[key]]
        # As bytes, a name is not taken for a folder to watch.
        return repr((self.names[index], shared, scan.headers.get(index))).encode(), files, beside

    def _file_images(self) -> Collection[str]:
        return self._header_scan.images

    def file_notes(self, index: int) -> Mapping[str, object]:
        return self._header_scan.notes.get(index, {})

    def read_as_rgb(self, fields: Collection[str]) -> None:
        self._change_options(
            {
                field: replace(option, channels=3)
                for field, option in self._options.items()
                if field in fields and option.kind == "image" and option.channels is None
                if (info := self._header_scan.typical.get((field,))) and info.photograph
                if self._header_scan.specs[field,].channels != 3
            }
        )

    def read_as_trained(self, trained: Mapping[str, FieldSpec], reads_units: bool = True) -> None:
        """Keep to a stored model's units where a new run would read its files otherwise.

        Its floats stay unscaled however large, and its 8-bit files are divided by more than 255.
        Scales and offsets count only if they did in training, and never without `reads_units`.
        Such a run also gains no mask, which its loss would not read.
        """
        changed = {}
        for field, option in self._options.items():
            spec = trained.get(field) or FieldSpec(reads_units=reads_units)
            if option.max_value and spec.dtype:
                divided = spec.dtype.itemsize == 1 and spec.max_value == option.max_value > 255
                if (divided or spec.dtype.is_floating_point) and not spec.units:
                    option = replace(option, dtype=spec.dtype)
            if not spec.reads_units and not option.assumes_units:
                option = replace(option, reads_units=False, bare=not (reads_units or spec.nodata))
            changed[field] = option
        self._change_options(changed)

    def _change_options(self, changed: Mapping[str, FieldSpec]) -> None:
        if any(option != self._options[field] for field, option in changed.items()):
            self._options = {**self._options, **changed}
            for cached in ("_header_scan", "_specs", "_recipe"):
                vars(self).pop(cached, None)

    def specs(self) -> dict[str, FieldSpec]:
        return dict(self._specs)

    @cached_property
    def _specs(self) -> dict[str, FieldSpec]:
        scan, specs = self._header_scan, dict[str, FieldSpec]()
        by_band = defaultdict[str, dict[str, Units | None]](dict)
        for key, spec in scan.specs.items():
            dtype = scan.typical[key].dtype
            white = full_scale(dtype, spec.max_value_for(dtype)) if spec.kind == "image" else None
            # A model that has learnt on a second or fourth band never takes that for alpha.
            learnt = spec.channels in (2, 4) and not any(info.alpha for info in scan.infos[key])
            alpha = False if learnt else None
            own = replace(spec, dtype=dtype, max_value=white, alpha=alpha, bare=False)
            if spec.kind == "image":
                own = replace(own, **settled_units(spec, scan.infos[key]))
            first = specs.get(key[0]) or replace(own, legend=None if key[1:] else scan.legend(key))
            channels = first.channels if first.channels == spec.channels else None
            specs[key[0]] = replace(first, bands=first.bands + key[1:], channels=channels)
            if key[1:]:
                by_band[key[0]][key[1]] = own.units
        for field, units in by_band.items():
            if len(set(units.values())) > 1:
                known = {band: each for band, each in units.items() if each}
                specs[field] = replace(specs[field], band_units=known)
        return specs
