"""`Sentinel2Products`: a sample, or several windows, for each `.SAFE` product."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset.base import Transforms
from srforge.dataset.sources.file_dataset import FileDataset
from srforge.dataset.sources.finding import products_in, samples_by_folder
from srforge.dataset.sources.options import Patterns, selected
from srforge.dataset.sources.windows import WINDOW, Region
from srforge.errors import BadFileError, BadTypeError, one_of
from srforge.files.geo.sentinel2 import BANDS


class Sentinel2Products(FileDataset):
    """Level-2A and 1C products, as reflectance by each one's own metadata.

    Each field is `{band: tensor}`, with every band at its own resolution. It has a `<field>_mask`
    that is false at no-data and saturation. A sample is named like its product, without `.SAFE`.

    Args:
        root: A folder of unpacked products, at any depth, or one product.
        mappings: The bands of each field, as in `{hr: [B05, B06]}`.
        mask_clouds: Also mask what Level-2A's SCL calls cloud, cirrus, cloud shadow or defective.
        window: A product is read as samples of at most this side. None reads it whole.
        include, exclude, region, gap: As for `ImageFolders`.
    """

    def __init__(
        self,
        root: str | Path,
        mappings: Mapping[str, Sequence[str]],
        *,
        mask_clouds: bool = True,
        include: Patterns = None,
        exclude: Patterns = None,
        region: Sequence[float] | None = None,
        gap: int = 0,
        window: int | None = WINDOW,
        transforms: Transforms = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        bands = _checked(mappings)
        try:
            products = products_in(Path(root).expanduser())
        except BadFileError as error:
            raise error.at(None, "params.root") from None
        if not products:
            raise BadFileError(
                f"{root} holds no .SAFE product. Unpack any zip files first. For a folder of band "
                "files for each scene, use LazyMultiSpectralDataset."
            ).at(None, "params.root")
        folders = {name: products[name] for name in selected(products, include, exclude)}
        specs = {f: FieldSpec(pattern=each, clouds=bool(mask_clouds)) for f, each in bands.items()}
        samples, part = samples_by_folder(folders, bands), Region(region, gap, window)
        super().__init__(samples, specs, True, transforms, cache_dir, part)


def _checked(mappings: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    given = mappings.items() if isinstance(mappings, Mapping) else ()
    if not given or not all(isinstance(bands, Sequence) and bands for _, bands in given):
        raise BadTypeError(
            f"mappings must map fields to bands, as {{hr: [B05, B06]}} does, not {mappings!r}."
        ).at(None, "params.mappings")
    checked = {field: [bands] if isinstance(bands, str) else [*bands] for field, bands in given}
    for field, bands in checked.items():
        for band in bands:
            one_of("Sentinel2Products", f"mappings.{field}", band, [*BANDS, "AOT", "WVP"])
    return checked
