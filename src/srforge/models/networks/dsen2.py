"""DSen2: Lanaras et al., "Super-resolution of Sentinel-2 images", ISPRS Journal 2018."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.data import FieldSpec
from srforge.errors import BadTypeError, BadValueError, MissingFieldError, did_you_mean, one_of
from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import conv, residual_block, zeroed
from srforge.ops.resize import resize

# The paper divides digital numbers by 2000, and reflectance is those numbers over 10000.
INPUT_GAIN = 5


class DSen2(Model):
    """Sharpens the 20 m and 60 m bands of a dict of bands, guided by the finer ones.

    As in the paper, one network serves the 20 m bands and a second, which sees all the bands, the
    60 m ones. Each adds to an enlargement of its bands: bicubic here, bilinear in the paper.
    The result is a dict of the sharpened bands alone.

    Args:
        bands_10m: The names of the finest bands.
        bands_20m: The names of the bands with half their resolution.
        bands_60m: The names of the bands with a sixth of it.
        scale: None puts every result on the 10 m grid. With 2, each band comes out at twice its
            own size, so that both networks can learn from one input reduced by 2.
        features: The width of the blocks. The paper's VDSen2 has 256.
        blocks: Residual blocks in each network. VDSen2 has 32.
    """

    any_layout = True

    def __init__(
        self,
        bands_10m: Sequence[str],
        bands_20m: Sequence[str],
        bands_60m: Sequence[str] = (),
        scale: int | None = None,
        features: int = 128,
        blocks: int = 6,
    ) -> None:
        super().__init__()
        check_sizes("DSen2", features=features, blocks=blocks)
        one_of("DSen2", "scale", scale, (None, 2))
        _check_names(bands_10m=bands_10m, bands_20m=bands_20m, bands_60m=bands_60m)
        groups = {1: bands_10m, 2: bands_20m, 6: bands_60m}
        check_sizes("DSen2", bands=sum(map(len, groups.values())), minimum=2)
        self.groups = {ratio: list(bands) for ratio, bands in groups.items() if bands}
        self.scale, self.reach = scale, 2 * blocks + 2 + 2 * max(self.groups)
        self.networks = nn.ModuleDict()
        for ratio in list(self.groups)[1:]:
            inputs = sum(len(bands) for finer, bands in groups.items() if finer <= ratio)
            self.networks[f"x{ratio}"] = nn.Sequential(
                conv(inputs, features),
                nn.ReLU(inplace=True),
                *(residual_block(features, 0.1) for _ in range(blocks)),
                zeroed(conv(features, len(groups[ratio]))),
            )

    def input_spec(self, parameter: str) -> FieldSpec:
        coarsest = max(self.groups)
        ratios = {band: coarsest // ratio for ratio, bands in self.groups.items() for band in bands}
        return FieldSpec(channels=1, bands=tuple(ratios), band_ratios=ratios)

    def forward(self, lrs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._check_bands(lrs)
        guides = [lrs[band] for band in self.groups[1]]
        sharp: dict[str, Tensor] = {}
        for ratio, bands in list(self.groups.items())[1:]:
            coarse = torch.cat([lrs[band] for band in bands], 1)
            base = resize(coarse, ratio)
            guides.append(base)
            detail = self.networks[f"x{ratio}"](INPUT_GAIN * torch.cat(guides, 1))
            if self.scale not in (None, ratio):
                assert self.scale is not None
                base = resize(coarse, self.scale)
                detail = functional.avg_pool2d(detail, ratio // self.scale)
            result = torch.add(base, detail, alpha=1 / INPUT_GAIN)
            sharp.update({band: result[:, i : i + 1] for i, band in enumerate(bands)})
        return sharp

    def _check_bands(self, lrs: Mapping[str, Tensor]) -> None:
        if not isinstance(lrs, Mapping):
            raise BadTypeError(
                f"DSen2 takes a dict of bands, not a {type(lrs).__name__}. "
                "LazyMultiSpectralDataset makes such fields."
            ).at(self, "io.inputs.lrs")
        finest = self.groups[1][0]
        for ratio, bands in self.groups.items():
            key = f"params.bands_{10 * ratio}m"
            for band in bands:
                if band not in lrs:
                    raise MissingFieldError(
                        f"DSen2 needs the band {band!r}, but its input holds {', '.join(lrs)}."
                        f"{did_you_mean(band, lrs)}"
                    ).at(self, key)
                check_images(self, lrs[band], None)
                channels, height, width = lrs[band].shape[1:]
                if (channels, height * ratio, width * ratio) != (1, *lrs[finest].shape[2:]):
                    raise BadValueError(
                        f"DSen2 takes {band!r} for a {10 * ratio} m band, so it must have one "
                        f"channel and 1/{ratio} of the size of {finest!r}, "
                        f"{list(lrs[finest].shape[2:])}, but it is {[channels, height, width]}."
                    ).at(self, key)


def _check_names(**groups: Sequence[str]) -> None:
    seen: list[str] = []
    for option, bands in groups.items():
        is_list = isinstance(bands, Sequence) and not isinstance(bands, str)
        if not is_list or not all(isinstance(band, str) for band in bands):
            raise BadTypeError(
                f"DSen2 needs {option} to be a list of band names, not {bands!r}."
            ).at(None, f"params.{option}")
        seen += bands
        if len(set(seen)) < len(seen):
            twice = next(band for band in seen if seen.count(band) > 1)
            raise BadValueError(f"DSen2 lists the band {twice!r} twice.").at(
                None, f"params.{option}"
            )
    if not 0 < len(groups["bands_10m"]) < len(seen):
        raise BadValueError(
            "DSen2 needs at least one band in bands_10m, and one in bands_20m or bands_60m."
        ).at(None, "params.bands_10m")
