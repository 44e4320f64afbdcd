"""Real-world degradations against BasicSR's: their speed, and the statistics of their results.

    git clone --branch v1.4.2 https://github.com/XPixelGroup/BasicSR
    python -m benchmarks.degradation --basicsr BasicSR --photographs FOLDER

BasicSR's own dataset and `feed_data` run, with the published settings. Its files are loaded from
that folder, since the package no longer imports with current libraries.
"""

import argparse
import importlib
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.timing import hardware, print_table
from srforge.dataset import ImageFolders, TrainingBatches
from srforge.ops.resize import resize
from srforge.transform import RealWorldDegradation

# Real-ESRGAN's train_realesrgan_x4plus.yml.
_BOTH = {
    "kernel_list": [f + k for f in ("", "generalized_", "plateau_") for k in ("iso", "aniso")],
    "kernel_prob": [0.45, 0.25, 0.12, 0.03, 0.12, 0.03],
    "blur_kernel_size": 21, "sinc_prob": 0.1, "betag_range": [0.5, 4], "betap_range": [1, 2],
    "gaussian_noise_prob": 0.5, "gray_noise_prob": 0.4, "jpeg_range": [30, 95],
}  # fmt: skip
SETTINGS = _BOTH | {f"{key}2": value for key, value in _BOTH.items()} | {
    "blur_sigma": [0.2, 3], "resize_prob": [0.2, 0.7, 0.1], "resize_range": [0.15, 1.5],
    "noise_range": [1, 30], "poisson_scale_range": [0.05, 3], "second_blur_prob": 0.8,
    "blur_sigma2": [0.2, 1.5], "resize_prob2": [0.3, 0.4, 0.3], "resize_range2": [0.3, 1.2],
    "noise_range2": [1, 25], "poisson_scale_range2": [0.05, 2.5], "final_sinc_prob": 0.8,
}  # fmt: skip


class Peer:
    """BasicSR's pipeline on images that are in memory: kernels, degradation and nothing else."""

    def __init__(self, folder: Path) -> None:
        from torchvision.transforms import functional as vision

        sys.modules["torchvision.transforms.functional_tensor"] = vision
        for name in ("basicsr", "basicsr.data", "basicsr.models", "basicsr.models.sr_model"):
            sys.modules[name] = ModuleType(name)  # Their __init__ would import every network.
            sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
        vars(sys.modules["basicsr.models.sr_model"])["SRModel"] = object
        self.data: Any = importlib.import_module("basicsr.data.realesrgan_dataset")
        self.model: Any = importlib.import_module("basicsr.models.realesrnet_model")
        strict = self.model.filter2D  # On a CPU, it fails on the layout that its JPEG leaves.
        self.model.filter2D = lambda images, kernels: strict(images.contiguous(), kernels)
        # The dataset is asked for its kernels alone, so its image is a dot that costs nothing.
        self.data.imfrombytes = lambda *_, **__: np.zeros((1, 1, 3), np.float32)
        self.data.cv2 = SimpleNamespace(copyMakeBorder=lambda dot, *_: dot, BORDER_REFLECT_101=0)
        self.kernels = object.__new__(self.data.RealESRGANDataset)
        vars(self.kernels).update(
            SETTINGS,
            opt=SETTINGS | {"use_hflip": False, "use_rot": False},
            paths=[""],
            file_client=SimpleNamespace(get=lambda *_: b""),
            kernel_range=list(range(7, 22, 2)),
            pulse_tensor=functional.pad(torch.ones(1, 1), [10] * 4),
        )

    def degradation(self, scale: int, sharpen: bool, device: str) -> Callable[[Tensor], Tensor]:
        state = SimpleNamespace(
            is_train=True,
            device=device,
            jpeger=self.model.DiffJPEG(differentiable=False).to(device),
            usm_sharpener=self.model.USMSharp().to(device),
            _dequeue_and_enqueue=lambda: None,
        )

        def degrade(images: Tensor) -> Tensor:
            state.opt = SETTINGS | {"scale": scale, "gt_usm": sharpen, "gt_size": images.shape[-1]}
            kernels = torch.utils.data.default_collate([self.kernels[0] for _ in images])
            self.model.RealESRNetModel.feed_data(state, kernels | {"gt": images})
            return state.lq

        return degrade


def statistics(hr: Tensor, lr: Tensor) -> dict[str, Tensor]:
    """For each image, how its degraded version differs from its bicubic reduction."""
    error = (lr - resize(hr, size=lr.shape[-2:])) * 255
    steps = (lr.mean(1) * 255).diff().abs()
    return {
        "PSNR, dB": 10 * (255**2 / error.square().mean((1, 2, 3))).log10(),
        "Mean shift, levels": error.mean((1, 2, 3)),
        "Colour error, levels": (error - error.mean(1, keepdim=True)).std((1, 2, 3)),
        "Step between neighbours, levels": steps.mean((1, 2)),
        "Steps at block edges, ratio": steps[..., 7::8].mean((1, 2)) / steps.mean((1, 2)),
    }


def patches(folder: Path, count: int, side: int, device: str = "cpu", **options: Any) -> Iterator:
    dataset = ImageFolders({"hr": folder}, channels=3, **options).take(48)
    options = {"steps_per_epoch": 1000, "patch_size": side, "channels_last": bool(options)}
    return iter(TrainingBatches(dataset, count, device=device, **options))


def speed(peer: Peer, folder: Path, device: str, calls: int, clock: Callable) -> Iterator[list]:
    """The mean of many calls, taken in turn: BasicSR draws one size for a whole batch."""
    cases = [(12, 256, 4, False), (12, 256, 4, True), (16, 128, 2, False), (32, 96, 4, False)]
    for count, side, scale, sharpen in [*cases, (4, 320, 4, False)]:
        hr = next(patches(folder, count, side, device)).hr
        ours, theirs = (
            RealWorldDegradation(scale, sharpen),
            peer.degradation(scale, sharpen, device),
        )
        batches = patches(folder, count, side, device, transforms=[ours])
        rivals = [partial(theirs, hr), partial(ours, hr), partial(next, batches)]
        rounds, totals = max(2, calls // 5) if sharpen else calls, np.zeros(3)
        for index, rival in [*enumerate(rivals)] * (rounds + 1):
            start = clock()
            rival()
            if device == "cuda":
                torch.cuda.synchronize()
            totals[index] += (clock() - start) * 1e3 / rounds if totals[index] else 1e-9  # Warm-up.
        name = f"{count} × {side}, ×{scale}{', sharpened' * sharpen}"
        yield [name, *totals.tolist(), *(totals[0] / totals[1:]).tolist()]


def compare(peer: Peer, folder: Path, images: int) -> Iterator[list]:
    rivals = peer.degradation(4, False, "cpu"), RealWorldDegradation(4)
    batches = islice(patches(folder, 1, 256), images)
    found = [[statistics(batch.hr, rival(batch.hr)) for rival in rivals] for batch in batches]
    for name in found[0][0]:
        values = (torch.cat([each[side][name] for each in found]) for side in (0, 1))
        deciles = (each.nanquantile(torch.tensor([0.1, 0.5, 0.9])) for each in values)
        yield [name, *(" / ".join(f"{v:.2f}" for v in each) for each in deciles)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--basicsr", type=Path, required=True, help="the folder of its source")
    parser.add_argument("--photographs", type=Path, required=True, help="of 320 pixels or more")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--images", type=int, default=300, help="for the statistics")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    peer, folder = Peer(options.basicsr), options.photographs
    clock = time.process_time if options.processor_time else time.perf_counter
    print(hardware(options.device))
    if options.calls:
        header = ["Patches", "BasicSR, ms", "The transform, ms", "A whole batch, ms"]
        rows = speed(peer, folder, options.device, options.calls, clock)
        print_table([*header, "Transform, times faster", "Batch, times faster"], rows)
    if options.images:
        header = ["10% / median / 90%", "BasicSR", "SR-Forge"]
        print_table(header, compare(peer, folder, options.images))


if __name__ == "__main__":
    main()
