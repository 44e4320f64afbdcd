"""What the headers of a dataset's files say: channels, types, no-data, and what does not fit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from srforge.data import FieldSpec
from srforge.data.colours import unlike_palettes
from srforge.dataset.sources.clouds import classification_of
from srforge.dataset.sources.finding import Files, stacked_keys
from srforge.dataset.sources.reading import align, open_field
from srforge.dataset.sources.sizes import Headers, unlike_frames, unlike_sizes
from srforge.dataset.sources.units import is_far_above_one, unlike_units
from srforge.dataset.sources.windows import Windows
from srforge.dataset.staged import Key
from srforge.dataset.threads import ask_disk, read_ahead
from srforge.errors import BadFileError, UserError
from srforge.files import (
    ImageFile,
    ImageInfo,
    Kind,
    Legend,
    Raster,
    are_alone,
    full_scale,
    matched_channels,
    open_image,
)
from srforge.files.geo.meaning import mostly_alpha
from srforge.metrics.core.units import LARGEST_UNIT_VALUE
from srforge.progress import with_progress
from srforge.transform.pictures import LARGEST_KERNEL, sums_to_one

Infos = list[tuple[int, ImageInfo]]  # The files of one key, each with the index of its sample.

_FILES_SAMPLED = 8


class HeaderScan:
    """Reads every header once. Files of floats or with alpha are decoded, until one shows a gap.

    `specs` completes the `options` for each key. `ratios` gives the pixels per cell of the keys
    whose resolutions are prescribed. With None, the sizes and places of fields are not compared.
    `rescaled` says that a transform may scale the values. `windows` are the parts of each sample's
    files that are read: those given, or else their overlap. If `alone`, none has a sidecar.
    """

    def __init__(
        self,
        samples: Sequence[Files],
        windows: Sequence[Windows],
        options: Mapping[str, FieldSpec],
        ratios: Mapping[Key, int] | None,
        rescaled: bool = False,
    ) -> None:
        self.problems: dict[int, list[UserError]] = defaultdict(list)
        self.images: set[str] = set()
        self.notes: dict[int, dict[str, object]] = defaultdict(dict)
        self.typical: dict[Key, ImageInfo] = {}
        self.infos: dict[Key, list[ImageInfo]] = {}
        self.windows, self._options, self._aligned = list(windows), options, ratios is not None
        self.alone = are_alone(p for files in samples for paths in files.values() for p in paths)
        headers = self._probe_all(samples)
        if settled := _settled_alpha(headers.values(), options):
            self._options = options = {**options, **settled}
            self.problems.clear()
            headers = self._probe_all(samples)
        self.headers = headers = {
            i: found for i, found in headers.items() if i not in self.problems
        }
        channels, masked, stacks = {}, set(), stacked_keys(samples)
        for key in next(iter(headers.values()), ()):
            infos = [(i, info) for i, found in headers.items() for info in found[key]]
            field, option = key[0], options[key[0]]
            channels[key] = self._common_channels(key, infos, option)
            self.infos[key] = [info for _, info in infos]
            plain = infos
            if option.kind == "labels" and not option.colours:
                for position, problem in unlike_palettes(self.infos[key]):
                    self.problems[infos[position][0]].append(BadFileError(problem))
            if option.units or any(info.units for _, info in infos):
                for position, problem in unlike_units(option, self.infos[key]):
                    self.problems[infos[position][0]].append(BadFileError(problem))
                plain = [(i, info) for i, info in infos if not option.units_for(info)]
            if plain:
                self._check_types(plain, option)
            if plain and not rescaled:
                self._check_max_value(field, plain, option)
            if not _sums_to_one(self.typical[key]):
                self.images.add(field)
            if field not in masked and _needs_mask(infos, option):
                masked.add(field)
        self.specs = {
            k: replace(options[k[0]], channels=count, frames=k in stacks, nodata=k[0] in masked)
            for k, count in channels.items()
        }
        misfits = () if ratios is None else unlike_sizes(headers, ratios)
        for index, error in (*misfits, *unlike_frames(headers)):
            self.problems[index].append(error)

    def legend(self, key: Key) -> Legend | None:
        """That of a field's typical file."""
        with open_field(self.typical[key].path, self._options[key[0]]) as image:
            return legend if any(legend := image.legend()) else None

    def _probe_all(self, samples: Sequence[Files]) -> dict[int, Headers]:
        found = ask_disk(lambda index: self._probe(index, samples[index]), range(len(samples)))
        return dict(enumerate(with_progress(found, "Reading headers", len(samples))))

    def _probe(self, index: int, files: Files) -> Headers:
        images: dict[Key, list[ImageFile]] = {}
        opened, given = list[ImageFile](), self.windows[index]
        try:
            for key, paths in files.items():
                option, images[key] = self._options[key[0]], []
                for path in paths:
                    try:
                        image = open_field(
                            path, option, given.get(path) if given else None, self.alone
                        )
                        opened.append(image)
                        images[key].append(image)
                        if option.clouds:
                            classification_of(path)
                    except UserError as error:
                        self.problems[index].append(error)
            if self._aligned and not given and index not in self.problems:
                align(images)
            for image in opened:
                image.check_size()
        except UserError as error:
            self.problems[index].append(error)
        finally:
            for image in opened:
                image.close()
        self.windows[index] = {i.info.path: i.info.window for i in opened if i.info.window}
        return {key: [image.info for image in frames] for key, frames in images.items()}

    def _common_channels(self, key: Key, infos: Infos, option: FieldSpec) -> int:
        kinds = Counter((info.channels, info.dtype) for _, info in infos)
        usual = kinds.most_common(1)[0][0]
        typical = next(info for _, info in infos if (info.channels, info.dtype) == usual)
        self.typical[key], channels = typical, option.channels or typical.channels
        mixed = len({count for count, _ in kinds}) > 1
        if mixed and not option.channels and typical.photograph:
            channels = max(info.channels - info.alpha for _, info in infos if info.photograph)
        plain = option.kind == "image" and len(key) == 1
        for index, info in infos:
            if channels == 3 and info.channels - info.alpha == 1 and len(key) == 1:
                self.notes[index][f"{key[0]}_grey"] = True
            if info.dtype != typical.dtype and plain and not option.units_for(info):
                white = full_scale(info.dtype, option.max_value_for(info.dtype))
                self.notes[index][f"{key[0]}_stored"] = FieldSpec("image", info.dtype, white)
            try:
                matched_channels(info, channels)
            except UserError as error:
                self.problems[index].append(error)
        return channels

    def _check_types(self, infos: Infos, option: FieldSpec) -> None:
        """Images of several types must come out on one scale."""
        types = Counter(info.dtype for _, info in infos)
        scaled = [dtype for dtype in types if full_scale(dtype, option.max_value) > 1]
        if option.kind != "image" or len(types) == 1 or not scaled:
            return
        usual = max(scaled, key=types.__getitem__)
        other = next(info.path for _, info in infos if info.dtype == usual)
        for index, info in infos:
            if info.dtype != usual and not _same_units(info, usual, option.max_value):
                self.problems[index].append(
                    BadFileError(
                        f"{info.path} holds {info.dtype} and {other} holds {usual}, so their "
                        "values would be scaled differently. Save them in one type, or give each "
                        "type a dataset of its own."
                    )
                )

    def _check_max_value(self, field: str, infos: Infos, option: FieldSpec) -> None:
        """Floats are never scaled, so those of a field with a `max_value` must need no scaling.

        An option with a type stands for a stored model, which has learnt on them as they are.
        """
        if option.dtype or not option.max_value or option.max_value <= LARGEST_UNIT_VALUE:
            return
        floats = all(info.dtype.is_floating_point for _, info in infos)  # A mix is checked apart.
        for index, info in infos[:: len(infos) // _FILES_SAMPLED + 1] if floats else ():
            if is_far_above_one(_valid_values(info)):
                self.problems[index].append(
                    BadFileError(
                        f"{info.path} holds floats far above 1, which max_value does not scale. "
                        f"Add the transform {{_target: Divide, params: {{value: "
                        f"{option.max_value:g}}}, io: {{inputs: {{image: {field}}}}}}}, or leave "
                        "max_value out to keep the values as they are."
                    )
                )
                return


def _settled_alpha(
    headers: Iterable[Headers], options: Mapping[str, FieldSpec]
) -> dict[str, FieldSpec]:
    """The options of each field whose files disagree on whether their last band is alpha."""
    judged = defaultdict(list)
    for found in headers:
        for key, infos in found.items():
            for info in infos:
                if info.alpha_judged:
                    judged[key[0]].append(info.alpha)
    return {
        field: replace(options[field], alpha=mostly_alpha(each))
        for field, each in judged.items()
        if len(set(each)) > 1
    }


def _needs_mask(infos: Infos, option: FieldSpec) -> bool:
    if option.kind == "mask":
        return False
    if option.nodata or any(info.nodata is not None or info.mask_band for _, info in infos):
        return True
    if option.colours and any(info.alpha_masks for _, info in infos):
        return True
    unsure = [info for _, info in infos if info.dtype.is_floating_point or info.alpha_masks]
    gaps = read_ahead(lambda info: _has_gaps(info, option.kind), unsure)
    return any(with_progress(gaps, "Looking for no-data (always_mask spares this)", len(unsure)))


def _read(info: ImageInfo, kind: Kind = "image") -> Raster:
    with open_image(info.path, kind, nodata=info.nodata, window=info.window) as image:
        return image.read()


def _has_gaps(info: ImageInfo, kind: Kind) -> bool:
    try:
        return _read(info, kind).valid() is not None
    except UserError:
        return False  # Reading the sample raises this again.


def _valid_values(info: ImageInfo) -> torch.Tensor:
    try:
        raster = _read(info)
    except UserError:
        return torch.empty(0)  # Reading the sample raises this again.
    return raster.pixels if (valid := raster.valid()) is None else raster.pixels[valid]


def _sums_to_one(info: ImageInfo) -> bool:
    """Whether a file could be a blur kernel, or one for each channel."""
    if not info.dtype.is_floating_point or not info.height == info.width <= LARGEST_KERNEL:
        return False
    return (values := _valid_values(info)).shape == info.shape and sums_to_one(values)


def _same_units(info: ImageInfo, usual: torch.dtype, max_value: float | None) -> bool:
    """Whether a file is scaled like those of the integer type `usual`."""
    if info.dtype.is_floating_point:
        return not is_far_above_one(_valid_values(info))
    if max_value is None:
        return {info.dtype, usual} == {torch.uint8, torch.uint16}
    return all(torch.iinfo(dtype).max >= max_value for dtype in (info.dtype, usual))
