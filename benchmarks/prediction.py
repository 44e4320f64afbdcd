"""Prediction beside spandrel's call, ONNX Runtime and OpenVINO, in memory and on folders.

In memory, every rival has been set up and called once before it is timed. A short job of ours never
compiles, and a long one has. On folders the network is loaded, and all else is timed.
"""

import argparse
import importlib.util
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import torch
from PIL import Image
from torch.nn import functional

from benchmarks.timing import hardware, print_table
from srforge import files, models
from srforge.data import Entry
from srforge.inference import Predictor, predict
from srforge.inference.runtimes import openvino
from srforge.transform.geometry import Grid, crop

Rival = Callable[[], object]

NETWORKS = {
    "srvgg": (partial(models.Architecture, "srvgg", 4), (96, 160), (480, 640)),
    "span": (partial(models.Architecture, "span", 4), (96, 160), (480, 640)),
    "esrgan": (partial(models.Architecture, "esrgan", 4, num_blocks=6), (48, 64), (128, 192)),
    "dctlsa": (partial(models.Architecture, "dctlsa", 4), (48, 64), (128, 192)),
    "swinir": (partial(models.Architecture, "swinir", 4, preset="light"), (64, 96), (176, 320)),
    "compact": (partial(models.Compact, 2), (180, 320), (1080, 1920)),
    "fsrcnn": (partial(models.FSRCNN, 2), (180, 320), (1080, 1920)),
    "edsr": (partial(models.EDSR, 2), (64, 96), (180, 320)),
}
USUAL = ["srvgg", "span", "esrgan", "dctlsa", "compact", "edsr"]
FOLDERS = {
    "photographs": ("srvgg", 4, (270, 480)),
    "photographs, light network": ("compact", 8, (540, 960)),
    "thumbnails": ("span", 200, (32, 32)),
}


def picture(*shape: int) -> torch.Tensor:
    """Smooth noise with a little grain, in [0, 1]."""
    coarse = torch.rand(1, int(np.prod(shape[:-2])), shape[-2] // 8 + 1, shape[-1] // 8 + 1)
    smooth = functional.interpolate(coarse, shape[-2:], mode="bilinear").view(1, *shape)
    return 0.9 * smooth + 0.1 * torch.rand_like(smooth)


def built(name: str) -> models.Model:
    model = NETWORKS[name][0]().eval()
    for weights in model.parameters():
        if not weights.any():  # Layers that start at zero would hide any seam.
            weights.normal_(std=0.01)
    return model


def plain_call(model: models.Model, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """spandrel's own, or for our networks a call of the module."""
    if (weights := model.spandrel_weights()) is None:
        return lambda image: model.to(device)(image.to(device)).cpu()
    import spandrel

    descriptor = spandrel.ModelLoader().load_from_state_dict(weights).to(device).eval()
    return lambda image: descriptor(image.to(device)).cpu()


def runtimes(model: models.Model, image: torch.Tensor) -> dict[str, Rival]:
    """Those that are installed, each compiled for this one size, in float32."""
    with model.weights_fixed():
        torch.onnx.export(model, (image,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    rivals, threads = dict[str, Rival](), torch.get_num_threads()
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(file.getvalue(), options)
        rivals["ONNX Runtime"] = lambda: session.run(None, {"x": image.numpy()})[0]
    if openvino.is_installed():
        core = openvino.imported().Core()
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        compiled = core.compile_model(core.read_model(file.getvalue()), "CPU", settings)
        rivals["OpenVINO"] = lambda: compiled(image.numpy(), share_outputs=True)[0]
    return rivals


def in_a_long_job(predictor: Predictor, image: torch.Tensor) -> bool:
    """Tell it that many such images follow. True if it has handed them to OpenVINO."""
    batch, grid = Entry([""], image=image), Grid.of({"image": image.shape[-2:]})
    with predictor.running() as learnt:
        for _ in range(3):  # The first calls only show what a pixel takes.
            list(predictor.pieces(grid, lambda window: crop(batch, grid, *window), repeats=10**4))
            if learnt.runtime.graphs:
                return True
    return False


def fastest(rivals: Mapping[str, Rival], seconds: float) -> dict[str, float]:
    """Each rival's best time, of as many rounds as take about so many seconds for each."""
    best, start = dict.fromkeys(rivals, float("inf")), time.perf_counter()
    while True:
        for name, rival in rivals.items():
            before = time.perf_counter()
            rival()
            best[name] = min(best[name], time.perf_counter() - before)
        if time.perf_counter() - start > seconds * len(rivals):
            return best


def network_row(name: str, size: tuple[int, int], options: argparse.Namespace) -> list[object]:
    model, image = built(name), picture(3, *size)
    rivals: dict[str, Rival] = {"plain": partial(plain_call(model, options.device), image)}
    rivals |= runtimes(model, image) if options.device == "cpu" else {}
    ours = partial(Predictor, model, device=options.device, precision=options.precision)
    rivals["short"] = partial(ours(runtime="torch"), image)
    if options.device == "cpu" and in_a_long_job(predictor := ours(), image):
        rivals["long"] = partial(predictor, image)
    results = {kind: torch.as_tensor(rival()).clamp(0, 1).clone() for kind, rival in rivals.items()}
    gaps = {kind: 255 * (each - results["plain"]).abs().max() for kind, each in results.items()}
    if options.precision == "fp32" and not max(gaps.values()) <= 1:
        raise SystemExit(f"The results of {name} differ, in grey levels: {gaps}")
    seconds = fastest(rivals, options.seconds)
    seconds.setdefault("long", seconds["short"])
    peers = [seconds.get(kind, "") for kind in ("ONNX Runtime", "OpenVINO")]
    best = min(filter(None, peers), default=None)
    ratios = [best / seconds[job] if best else "" for job in ("short", "long")]
    gap = max(gaps[kind].item() for kind in gaps.keys() & {"short", "long"})
    chosen = "OpenVINO" if "long" in rivals else "PyTorch"
    times = seconds["plain"], *peers, seconds["short"], seconds["long"]
    return [name, "×".join(map(str, size)), *times, chosen, *ratios, round(gap, 3)]


def folder_row(case: str, options: argparse.Namespace) -> list[object]:
    name, count, size = FOLDERS[case]
    count, size = (3, (16, 24)) if options.quick else (count, size)
    model, images = built(name), [picture(3, *size) for _ in range(count)]
    plain = plain_call(model, options.device)
    # Jobs this short would not repay importing the tracer, which the other table has done already.
    settings = {"device": options.device, "precision": options.precision, "runtime": "torch"}
    ours = partial(Predictor, model, **settings)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for index, image in enumerate(images):
            pixels = files.to_stored(image[0], torch.uint8)
            files.write_image(folder / f"in/{index}.jpg", pixels, quality=95)

        def script() -> None:
            for path in (folder / "in").iterdir():
                pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB")))
                sharp = plain(pixels.permute(2, 0, 1)[None].contiguous() / 255)[0].clamp(0, 1)
                stored = sharp.mul(255).round().byte().permute(1, 2, 0).numpy()
                Image.fromarray(stored).save(folder / f"{path.stem}.png")

        def network() -> None:
            predictor = ours()
            with predictor.running() as learnt, learnt.tiler.keeping_memory():
                for image in images:
                    predictor(image)

        def job() -> None:
            predict(ours(), folder / "in", folder / "out", overwrite=True)

        ours()(images[0]), plain(images[0])
        alone, whole, theirs = fastest({"": network, "job": job, "script": script}, 0).values()
    described = f"{count} {case}, {name}, {size[0]}×{size[1]}"
    return [described, alone, whole, theirs, whole / alone, theirs / whole]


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
    parser.add_argument("--networks", nargs="*", default=USUAL, choices=NETWORKS)
    parser.add_argument(
        "--sizes", nargs="+", default=["small", "large"], choices=["small", "large"]
    )
    parser.add_argument("--no-folders", action="store_true")
    parser.add_argument("--scene", action="store_true", help="also a whole Sentinel-2 scene")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each rival in each row")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(hardware(options.device))
    if options.scene:
        side = 300 if options.quick else 10980
        rows = scene_rows(side, side, options.device)
        print_table(["Model", "GeoTIFF", "Seconds", "Peak GB"], rows)
    header = ["Network", "Input", "spandrel or module, s", "ONNX Runtime", "OpenVINO"]
    header += ["Ours, short job", "Ours, long job", "Run by"]
    header += ["Best runtime / short", "Best runtime / long", "Gap, levels"]
    print("Seconds for one image. No rival's set-up is counted: loading, export or compiling.")
    cases = [
        (name, (16, 24) if options.quick else size)
        for name in options.networks
        for kind, size in zip(("small", "large"), NETWORKS[name][1:], strict=True)
        if kind in options.sizes
    ]
    print_table(header, (network_row(*case, options) for case in dict.fromkeys(cases)))
    if not options.no_folders:
        print("Seconds for a folder. Only loading the network is not counted. PyTorch runs all.")
        header = ["JPEG to PNG", "Network, image by image, s", "predict", "spandrel and Pillow"]
        header += ["predict / network", "Script / predict"]
        print_table(header, (folder_row(case, options) for case in FOLDERS))


if __name__ == "__main__":
    main()
