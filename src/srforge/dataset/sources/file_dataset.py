"""What the datasets that read image files share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srforge.data import Entry, FieldSpec
from srforge.data.binding import is_built_in
from srforge.dataset.base import Dataset, Transforms
from srforge.dataset.sources.header_scan import Files, HeaderScan
from srforge.dataset.sources.reading import FieldReader
from srforge.dataset.staged import Coding, Key, Staged, dotted, nested
from srforge.errors import BadValueError, UserError
from srforge.files import full_scale
from srforge.transform.data.values import Pointwise
from srforge.transform.pictures import trimmed

Patterns = str | Sequence[str] | None


class FileDataset(Dataset):
    """Named samples with one file, or a stack of frames, for each field or band."""

    random = False
    _not_in_key = Dataset._not_in_key | {"names", "files", "_header_scan"}

    def __init__(
        self,
        samples: Mapping[str, Files],
        readers: Mapping[str, FieldReader],
        aligned: bool,
        transforms: Transforms,
        cache_dir: str | Path | None,
    ) -> None:
        super().__init__(transforms, cache_dir)
        self.names, self.files, self._readers = list(samples), list(samples.values()), readers
        self.aligned = aligned
        counts = [(key, len(paths)) for files in self.files for key, paths in files.items()]
        self._stacks = {key for key, count in counts if count > 1}
        self._frames = max(count for _, count in counts)

    def __len__(self) -> int:
        return len(self.names)

    def load(self, index: int) -> Entry:
        return self._read(index).decoded()

    def _start(self, index: int) -> Staged:
        return self._read(index)

    def _read(self, index: int) -> Staged:
        for problem in self._problems_at(index):
            raise problem
        values: dict[Key, Any] = {("name",): self.names[index]}
        codings: dict[Key, Coding] = {}
        valid: dict[Key, Tensor] = {}
        for key, paths in self.files[index].items():
            reader, channels = self._readers[key[0]], self._header_scan.channels[key]
            if key in self._stacks:
                read = reader.read_frames(paths, channels, self._frames)
                values[("alphas",)] = (torch.arange(self._frames) < len(paths)).float()
            else:
                read = reader.read(paths[0], channels)
            values[key], codings[key] = read.pixels, read.coding
            if key[0] in self._header_scan.masked:
                valid[key] = read.mask()
        entry = nested(values.items())
        entry.update(self._masks(values, valid))
        return Staged(trimmed(entry) if self.aligned else entry, codings)

    def _masks(self, values: Mapping[Key, Any], valid: Mapping[Key, Tensor]) -> Entry:
        """The `<field>_mask` of each field with no-data, joined with a mask of that name."""
        masks = {}
        for (field, *band), mask in valid.items():
            key = (f"{field}_mask", *band)
            given = values.get(key, values.get(key[:1]))
            if given is not None and given.shape[-2:] != mask.shape[-2:]:
                raise BadValueError(
                    f"The field {key[0]!r} has another size than {dotted((field, *band))!r}, "
                    "whose no-data it must hold too. Give it another name."
                )
            masks[key] = mask if given is None else mask & (given != 0)
        return nested(masks.items())

    def _prescribed_ratios(self) -> dict[Key, int]:
        return {}

    @cached_property
    def _header_scan(self) -> HeaderScan:
        ratios = self._prescribed_ratios() if self.aligned else None
        rescaled = any(isinstance(t, Pointwise) or not is_built_in(t) for t in self.transforms)
        return HeaderScan(self.files, self._readers, ratios, rescaled)

    def _problems_at(self, index: int) -> Sequence[UserError]:
        # Copies, since callers add their own context to an error.
        return [copy(problem).at(self) for problem in self._header_scan.problems.get(index, ())]

    def sources(self, index: int) -> list[Path]:
        return [path for paths in self.files[index].values() for path in paths]

    def _identity(self, index: int) -> object:
        # Channels and masks depend on the other files of the dataset as well.
        shared = self._header_scan.channels, self._header_scan.masked
        # As bytes, a name is not taken for a folder to watch.
        return repr((self.names[index], shared)).encode(), self.files[index]

    def _file_images(self) -> Collection[str]:
        return self._header_scan.images

    def grey_fields(self, index: int) -> list[str]:
        return list(self._header_scan.repeated.get(index, ()))

    def read_as_rgb(self, fields: Collection[str]) -> None:
        changed = {
            field: replace(reader, channels=3)
            for field, reader in self._readers.items()
            if field in fields and reader.kind == "image" and reader.channels is None
            if (info := self._header_scan.typical.get((field,))) and info.photograph
            if self._header_scan.channels[(field,)] != 3
        }
        if changed:
            self._readers = {**self._readers, **changed}
            for cached in ("_header_scan", "_recipe"):
                vars(self).pop(cached, None)

    def specs(self) -> dict[str, FieldSpec]:
        scan, specs = self._header_scan, dict[str, FieldSpec]()
        for key, info in scan.typical.items():
            field, reader = key[0], self._readers[key[0]]
            spec = specs.get(field) or FieldSpec(
                reader.kind,
                info.dtype,
                full_scale(info.dtype, reader.max_value) if reader.kind == "image" else None,
                scan.channels[key],
                frames=key in self._stacks,
                nodata=field in scan.masked,
                label_map=dict(reader.label_map or {}),
            )
            specs[field] = replace(spec, bands=spec.bands + key[1:])
        return specs


def selected(names: Iterable[str], include: Patterns, exclude: Patterns) -> list[str]:
    """The names that match a pattern of `include`, if there is one, and none of `exclude`."""
    names = chosen = list(names)
    known = set(names)
    for option, given in (("include", include), ("exclude", exclude)):
        if given is None:
            continue
        patterns = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        matched = set()
        for pattern in map(str, patterns):
            hits = [pattern] if pattern in known else [n for n in names if fnmatchcase(n, pattern)]
            # A pattern that matches nothing is a typo that would leak validation into training.
            if not hits:
                raise BadValueError(
                    f"The {option} pattern {pattern!r} matches no sample. Names look like "
                    f"{', '.join(names[:3])}; * stands for any text."
                ).at(None, f"params.{option}")
            matched.update(hits)
        chosen = [name for name in chosen if (name in matched) == (option == "include")]
        if not chosen:
            raise BadValueError(f"No sample is left after {option}: {given}.").at(
                None, f"params.{option}"
            )
    return chosen
