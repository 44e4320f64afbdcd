"""Tiled beside untiled prediction, and the memory that a Sentinel-2 scene takes."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import torch
from torch.nn import functional

from benchmarks.timing import hardware, print_table, race
from srforge import models
from srforge.data import Entry, named_tensors
from srforge.inference import Predictor, predict


def picture(*shape: int) -> torch.Tensor:
    """Smooth noise with a little grain, in [0, 1]."""
    coarse = torch.rand(1, int(np.prod(shape[:-2])), shape[-2] // 8 + 1, shape[-1] // 8 + 1)
    smooth = functional.interpolate(coarse, shape[-2:], mode="bilinear").view(1, *shape)
    return 0.9 * smooth + 0.1 * torch.rand_like(smooth)


def cases(quick: bool) -> Iterator[tuple[str, models.Model, Entry]]:
    height, width = (12, 900) if quick else (1080, 1920)
    photograph = Entry(image=picture(3, height, width))
    yield "Compact ×2", models.Compact(2), photograph
    yield "FSRCNN ×2", models.FSRCNN(2), photograph
    yield "EDSR baseline ×2", models.EDSR(2), photograph
    pair = Entry(before=picture(3, height, width), after=picture(3, height, width))
    yield "ChangeUNet", models.ChangeUNet(), pair
    height, width = (6, 300) if quick else (384, 384)
    network = models.RRDBNet(4, blocks=9 if quick else 23)
    yield "RRDBNet ×4", network, Entry(image=picture(3, height, width))
    yield "HighResNet ×3, 9 frames", models.HighResNet(3), Entry(lrs=picture(1, 9, height, width))
    height, width = (6, 900) if quick else (900, 900)
    bands = {f"{r}": picture(1, height // r, width // r) for r in (1, 2, 6)}
    yield "DSen2", models.DSen2(["1"], ["2"], ["6"]), Entry(lrs=bands)


def tiling_rows(quick: bool, device: str) -> Iterator[list[object]]:
    for name, model, entry in cases(quick):
        with torch.no_grad():
            # Layers that start at zero would hide any seam.
            for weights in model.parameters():
                if not weights.any():
                    weights.normal_(std=0.01)
        rivals = {
            kind: partial(Predictor(model, tile=tile, device=device), entry)
            for kind, tile in (("tiled", None), ("whole", 0))
        }
        tiled, whole = (dict(named_tensors({"result": run()})) for run in rivals.values())
        levels = 255 * max((tiled[key] - whole[key]).abs().max().item() for key in whole)
        if isinstance(model, models.Compact | models.FSRCNN | models.EDSR) and levels > 1:
            raise SystemExit(f"Tiles change the result of {name} by {levels:.2f} grey levels.")
        seconds = race(rivals, seconds=0.1, rounds=1 if quick else 3, device=device)
        size = "×".join(map(str, next(named_tensors(entry))[1].shape[-2:]))
        ratio = seconds["tiled"] / seconds["whole"]
        yield [name, size, levels, seconds["whole"], seconds["tiled"], ratio]


def write_scene(path: Path, height: int, width: int) -> None:
    strip = (10000 * picture(4, 256, width)[0]).numpy().astype("uint16") + 1
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 6e5, 0, -10, 5e6)}
    with rasterio.open(
        path, "w", "GTiff", width, height, 4, dtype="uint16", nodata=0, **place
    ) as file:
        for top in range(0, height, 256):
            bottom = min(height, top + 256)
            file.write(strip[:, : bottom - top], window=((top, bottom), (0, width)))


def enlarge_scene(name: str, source: Path, device: str) -> tuple[float, float]:
    """The seconds, and the peak gigabytes of this whole process."""
    model = models.Bicubic(2) if name == "Bicubic" else models.Compact(2, channels=4)
    start = time.perf_counter()
    (result,) = predict(Predictor(model, device=device), source, source.with_stem("enlarged"))
    seconds = time.perf_counter() - start
    with rasterio.open(source) as before, rasterio.open(result) as after:
        if (after.crs, after.bounds, after.width) != (before.crs, before.bounds, 2 * before.width):
            raise SystemExit("The enlarged scene is not where its source is.")
    result.unlink()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def scene_rows(height: int, width: int, device: str) -> Iterator[list[object]]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "scene.tif"
        # A process inherits its parent's peak, so each job gets one forked from a small server.
        context = multiprocessing.get_context("forkserver")
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            pool.submit(write_scene, source, height, width).result()
            for name in "Bicubic", "Compact":
                measured = pool.submit(enlarge_scene, name, source, device).result()
                yield [f"{name} ×2", f"{height}×{width}×4", *measured]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    torch.manual_seed(0)
    print(hardware(options.device))
    side = 300 if options.quick else 10980
    print_table(["Model", "GeoTIFF", "Seconds", "Peak GB"], scene_rows(side, side, options.device))
    header = ["Model", "Input", "Largest gap, grey levels", "Whole, s", "Tiled, s", "Tiled / whole"]
    print_table(header, tiling_rows(options.quick, options.device))


if __name__ == "__main__":
    main()
