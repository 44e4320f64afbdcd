"""Reading an image file into RGB pixels, beside Pillow, OpenCV and tifffile.

python -m benchmarks.reading [--quick]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import skimage.data
import tifffile
import torch
from PIL import Image

from benchmarks.timing import hardware, print_table, race
from srforge.files import list_images, pair_by_name, read_image
from srforge.ops.resize import resize

READERS: dict[str, Callable[[Path], np.ndarray]] = {
    "SR-Forge": lambda path: read_image(path).pixels.permute(1, 2, 0).numpy(),
    "Pillow": lambda path: np.asarray(Image.open(path)),
    "OpenCV": lambda path: cv2.imread(str(path), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH),
    "tifffile": tifffile.imread,
}


def photograph(height: int, width: int) -> np.ndarray:
    """A real photograph, mirrored until it fills the size, so that it keeps its fine detail."""
    image = skimage.data.astronaut()
    padding = ((0, height), (0, width), (0, 0))
    return np.ascontiguousarray(np.pad(image, padding, "symmetric")[:height, :width])


def files(folder: Path, rgb: np.ndarray) -> Iterator[tuple[str, Path, list[str]]]:
    """Each kind of file, with the peers that can read it without loss."""
    deep = rgb.astype(np.uint16) * 40 + np.random.default_rng(0).integers(
        40, size=rgb.shape, dtype="u2"
    )
    for label, suffix, options in [
        ("PNG", ".png", {}),
        ("JPEG", ".jpg", {"quality": 90}),
        ("BMP", ".bmp", {}),
        ("WebP", ".webp", {"quality": 90}),
        ("JPEG 2000", ".jp2", {}),
    ]:
        Image.fromarray(rgb).save(folder / f"a{suffix}", **options)
        yield label, folder / f"a{suffix}", ["Pillow", "OpenCV"]
    cv2.imwrite(str(folder / "a.png"), deep)
    yield "PNG, 16 bits", folder / "a.png", ["OpenCV"]
    for compression in (None, "lzw", "deflate"):
        tifffile.imwrite(folder / "a.tif", rgb, compression=compression)
        yield f"TIFF, {compression or 'raw'}", folder / "a.tif", ["Pillow", "OpenCV", "tifffile"]
    bands = np.tile(deep, 5)[..., :13]
    tifffile.imwrite(folder / "a.tif", bands, planarconfig="contig", compression="deflate")
    yield "TIFF, 13 bands", folder / "a.tif", ["tifffile"]


def reading_rows(folder: Path, rgb: np.ndarray, seconds: float) -> Iterator[list[object]]:
    with ThreadPoolExecutor(2) as pool:
        for label, path, peers in files(folder, rgb):
            rivals = {name: partial(READERS[name], path) for name in ["SR-Forge", *peers]}
            for name in peers:
                np.testing.assert_array_equal(
                    rivals["SR-Forge"](), rivals[name](), f"{label}, {name}"
                )
            rivals["threads"] = lambda p=path: list(pool.map(read_image, [p] * 4))
            times = race(rivals, seconds)
            yield [
                label,
                *(1000 * times[name] if name in times else "" for name in READERS),
                min(times[name] for name in peers) / times["SR-Forge"],
                1000 * times["threads"] / 4,
            ]


def resize_rows(rgb: np.ndarray, seconds: float) -> Iterator[list[object]]:
    pixels, image = torch.from_numpy(rgb).permute(2, 0, 1), Image.fromarray(rgb)
    for scale in (0.25, 0.5, 2):
        size = int(image.width * scale), int(image.height * scale)
        rivals = {
            "ours": partial(resize, pixels, scale),
            "Pillow": partial(image.resize, size, Image.Resampling.BICUBIC),
        }
        # Pillow has the same kernel, but other edges, and rounds after the width first.
        difference = rivals["ours"]().permute(1, 2, 0).numpy() - np.asarray(
            rivals["Pillow"](), float
        )
        assert np.abs(difference[4:-4, 4:-4]).mean() < 0.5
        yield [f"×{scale}", *(1000 * each for each in race(rivals, seconds).values())]


def indexing_rows(folder: Path, counts: list[int]) -> Iterator[list[object]]:
    for count in counts:
        folders = {suffix: folder / f"{count}{suffix}" for suffix in ("_HR", "x4")}
        for suffix, each in folders.items():
            each.mkdir()
            for index in range(count):
                (each / f"img_{index}{suffix}.png").touch()

        def index_files(folders: dict[str, Path] = folders) -> dict[str, dict[str, Path]]:
            return pair_by_name({key: list_images(each) for key, each in folders.items()})

        assert len(index_files()) == count
        yield [count, race({"ours": index_files}, 0, rounds=1)["ours"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    quick = parser.parse_args().quick
    rgb, seconds = (photograph(64, 96), 0.01) if quick else (photograph(1356, 2040), 1.0)
    print(f"{hardware()}. Milliseconds for {rgb.shape[1]}×{rgb.shape[0]} pixels.")
    with tempfile.TemporaryDirectory() as folder:
        header = ["File", *READERS, "Fastest peer / ours", "Ours on two threads"]
        print_table(header, reading_rows(Path(folder), rgb, seconds))
        print_table(["Bicubic resize, 8 bits", "SR-Forge", "Pillow"], resize_rows(rgb, seconds))
        counts = [100] if quick else [10_000, 100_000]
        print_table(["Pairs listed and matched", "Seconds"], indexing_rows(Path(folder), counts))


if __name__ == "__main__":
    main()
