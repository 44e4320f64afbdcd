"""What the datasets that read image files share."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from srforge.data import Entry, FieldSpec
from srforge.dataset.base import Dataset, Transforms
from srforge.dataset.sources.finding import Files
from srforge.dataset.sources.header_scan import HeaderScan
from srforge.dataset.sources.reading import Read, read_field, staged_sample
from srforge.dataset.staged import Key, Staged
from srforge.errors import UserError
from srforge.files import full_scale, open_image
from srforge.transform.lineage import declared
from srforge.transform.pictures import trimmed


class FileDataset(Dataset):
    """Named samples with one file, or a stack of frames, for each field or band.

    `options` say what the user asks of each field, and the files' headers give the rest.
    """

    random = False
    _not_in_key = Dataset._not_in_key | {"names", "files", "_header_scan"}

    def __init__(
        self,
        samples: Mapping[str, Files],
        options: Mapping[str, FieldSpec],
        aligned: bool,
        transforms: Transforms,
        cache_dir: str | Path | None,
    ) -> None:
        super().__init__(transforms, cache_dir)
        self.names, self.files, self._options = list(samples), list(samples.values()), options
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
        specs, files = self._header_scan.specs, self.files[index]
        reads = {key: [_whole(path, specs[key]) for path in files[key]] for key in files}
        staged = staged_sample(self.names[index], reads, specs, self._frames)
        return Staged(trimmed(staged.entry), staged.codings) if self.aligned else staged

    def _prescribed_ratios(self) -> dict[Key, int]:
        return {}

    @cached_property
    def _header_scan(self) -> HeaderScan:
        ratios = self._prescribed_ratios() if self.aligned else None
        steps = map(declared, self.transforms)
        rescaled = any(not s.keeps_units and s.role in (None, "prepare") for s in steps)
        return HeaderScan(self.files, self._options, ratios, rescaled)

    def _problems_at(self, index: int) -> Sequence[UserError]:
        # Copies, since callers add their own context to an error.
        return [copy(problem).at(self) for problem in self._header_scan.problems.get(index, ())]

    def sources(self, index: int) -> list[Path]:
        return [path for paths in self.files[index].values() for path in paths]

    def _identity(self, index: int) -> object:
        # Channels and masks depend on the other files of the dataset as well.
        shared = [(s.channels, s.frames, s.nodata) for s in self._header_scan.specs.values()]
        # As bytes, a name is not taken for a folder to watch.
        return repr((self.names[index], shared)).encode(), self.files[index]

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

    def read_as_trained(self, trained: Mapping[str, FieldSpec]) -> None:
        """Keep to a stored model's units where a new run's `max_value` would be treated otherwise.

        Its floats stay unscaled however large, and its 8-bit files are divided by more than 255.
        """
        changed = {}
        for field, option in self._options.items():
            if option.max_value and (spec := trained.get(field)) and spec.dtype:
                divided = spec.dtype.itemsize == 1 and spec.max_value == option.max_value > 255
                if divided or spec.dtype.is_floating_point:
                    changed[field] = replace(option, dtype=spec.dtype)
        self._change_options(changed)

    def _change_options(self, changed: Mapping[str, FieldSpec]) -> None:
        if any(option != self._options[field] for field, option in changed.items()):
            self._options = {**self._options, **changed}
            for cached in ("_header_scan", "_recipe"):
                vars(self).pop(cached, None)

    def specs(self) -> dict[str, FieldSpec]:
        scan, specs = self._header_scan, dict[str, FieldSpec]()
        for key, spec in scan.specs.items():
            dtype = scan.typical[key].dtype
            white = full_scale(dtype, spec.max_value_for(dtype)) if spec.kind == "image" else None
            first = specs.get(key[0]) or replace(spec, dtype=dtype, max_value=white)
            channels = first.channels if first.channels == spec.channels else None
            specs[key[0]] = replace(first, bands=first.bands + key[1:], channels=channels)
        return specs


def _whole(path: Path, spec: FieldSpec) -> Read:
    with open_image(path, spec.kind) as image:
        return read_field(image, spec)
