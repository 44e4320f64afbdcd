"""Rasters as rasterio writes and reads them, and a short run on them."""

import warnings
from pathlib import Path

import numpy as np
import rasterio
import yaml

from srforge import experiment
from srforge.evaluation import score
from srforge.metrics import L1

LANDSAT, NEW_BASELINE, PLAIN = (2.75e-5, -0.2), (1e-4, -0.1), (1e-4, 0)


def grid(metres=10, east=0, south=0):
    return rasterio.Affine(metres, 0, 500_000 + east, 0, -metres, 4_000_000 - south)


def raster(path, pixels, transform=None, units=None, mask=None, crs="EPSG:32633", **options):
    """`names`, `roles`, `tags` and `palette` are set on the file; other options create it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    names, roles, tags, palette = (
        options.pop(k, None) for k in ("names", "roles", "tags", "palette")
    )
    count, height, width = pixels.shape
    if str(path).endswith(".jp2"):
        options |= {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    options = {"driver": "GTiff", "dtype": pixels.dtype, "transform": transform or grid()} | options
    with rasterio.open(
        path, "w", count=count, height=height, width=width, crs=crs, **options
    ) as file:
        if roles:
            file.colorinterp = [rasterio.enums.ColorInterp[role] for role in roles]
        file.write(pixels)
        if units:
            file.scales, file.offsets = (np.broadcast_to(each, count).tolist() for each in units)
        if names:
            file.descriptions = names
        if tags:
            file.update_tags(**tags)
        if palette:
            file.write_colormap(1, palette)
        if mask is not None:
            file.write_mask(mask)
    return Path(path)


def stored(values, units, dtype="uint16"):
    scale, offset = (np.reshape(each, (-1, 1, 1)) for each in units)
    return np.rint((values - offset) / scale).astype(dtype)


def physical(path):
    """The values and the validity that GDAL reads."""
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
        scale, offset = (np.reshape(each, (-1, 1, 1)) for each in (file.scales, file.offsets))
        return file.read() * scale + offset, file.read_masks() > 0


def reflectance(channels=1, side=24, seed=0):
    return np.random.default_rng(seed).integers(100, 5000, (channels, side, side)) / 10000


def error(prediction, target, **options):
    return (
        score(str(prediction), target, metrics=[L1()], **options)
        .results[str(prediction)]
        .summary["L1"]
    )


def config(params, channels=1, kind="ImageFolders", mask=False, validation=None, test=None):
    """A run whose network stays close to bicubic enlargement by 2."""
    inputs = {"x": "sr", "y": "hr"} | ({"y_mask": "hr_mask"} if mask else {})
    sets = {"training": {}, "validation": validation or {}, "test": test or validation or {}}
    tree = {
        "model": {
            "_target": "Compact",
            "params": {"scale": 2, "channels": channels, "features": 4, "depth": 0},
            "io": {"inputs": {"image": "lr"}, "outputs": "sr"},
        },
        "dataset": {name: {"_target": kind, "params": params | own} for name, own in sets.items()},
        "loss": {"_target": "L1", "io": {"inputs": inputs}},
        "training": {
            "epochs": 1,
            "steps_per_epoch": 1,
            "batch_size": 2,
            "patch_size": 8,
            "lr": 1e-9,
        },
        "system": {"device": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(tree))
    return "run.yaml"


def trained(*arguments, **options):
    return experiment.train(config(*arguments, **options)).folder
