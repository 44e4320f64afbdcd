"""How much sooner the default recipe reaches the validation PSNR of a tuned AdamW.

    python -m benchmarks.recipe T91_FOLDER SET5_FOLDER [--networks EDSR] [--steps 12000] [--peer]

AdamW trains for `--steps` at four rates. The default recipe trains shorter runs, each with a whole
schedule, and the shortest that ends at least as high as the best AdamW counts. Each run has one
thread, and its processor time includes reading the images and validating.
"""

import argparse
import json
import logging
import tempfile
import time
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.timing import hardware
from srforge import experiment
from srforge.errors import DivergedError
from srforge.tracking import read_history

SPANDREL = "spandrel.architectures"
SMALL_SWINIR = {
    "img_size": 16,
    "embed_dim": 32,
    "depths": [2, 2],
    "num_heads": [2, 2],
    "window_size": 8,
    "mlp_ratio": 2,
    "upscale": 4,
    "upsampler": "pixelshuffledirect",
}
SMALL_SPAN = {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 16, "norm": False}


class Network(NamedTuple):
    target: str
    params: dict
    scale: int
    patch: int
    lowest_rate: float


NETWORKS = {
    "Compact": Network("Compact", {"scale": 2}, 2, 48, 1e-3),
    "EDSR": Network("EDSR", {"scale": 4, "features": 32, "blocks": 4}, 4, 48, 1e-3),
    "SwinIR": Network(f"{SPANDREL}.SwinIR.SwinIR", SMALL_SWINIR, 4, 64, 2.5e-3),
    "SPAN": Network(f"{SPANDREL}.SPAN.SPAN", SMALL_SPAN, 4, 48, 2e-3),
    "SAFMN": Network(f"{SPANDREL}.SAFMN.SAFMN", {"dim": 16, "n_blocks": 3}, 4, 64, 2.5e-3),
}


class Run(NamedTuple):
    network: str
    label: str
    psnr: float
    seconds: float


def train(data: list[str], name: str, steps: int, label: str, optimizer: dict | None) -> Run:
    network = NETWORKS[name]
    compared = {"inputs": {"x": "sr", "y": "hr"}}
    parameter = "x" if network.target.startswith(SPANDREL) else "image"
    config = {
        "model": {
            "_target": network.target,
            "params": network.params,
            "io": {"inputs": {parameter: "lr"}, "outputs": "sr"},
        },
        "dataset": {
            part: {
                "_target": "ImageFolders",
                "params": {"folders": {"hr": folder}, "scale": network.scale},
            }
            for part, folder in zip(("training", "validation"), data, strict=True)
        },
        "loss": {"_target": "L1", "io": compared},
        "validation_metrics": {
            "_target": "protocol",
            "params": {"name": "sr-y", "scale": network.scale},
            "io": compared,
        },
        "training": {"epochs": 1, "steps_per_epoch": steps, "patch_size": network.patch},
        "system": {"device": "cpu"},
        "optimizer": optimizer,
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.yaml")).write_text(json.dumps(config))
        started = time.process_time()
        try:
            experiment.train(path, out=Path(folder, "run"))
            psnr = read_history(Path(folder, "run"))[-1]["validation"]["PSNR"]
        except DivergedError:
            psnr = 0
    run = Run(name, label, psnr, time.process_time() - started)
    if label:
        print(f"| {name} | {label} | {steps} | {psnr:.3f} | {run.seconds:.1f} |", flush=True)
    return run


def runs_of(name: str, arguments: argparse.Namespace) -> list[tuple[str, int, str, dict | None]]:
    steps = arguments.steps
    rates = arguments.rates or [NETWORKS[name].lowest_rate * factor for factor in (1, 2, 4, 8)]
    rivals = {f"AdamW {r:g}": {"_target": "torch.optim.AdamW", "params": {"lr": r}} for r in rates}
    rivals |= {"peer": {"_target": "pytorch_optimizer.SOAP"}} if arguments.peer else {}
    ours = [(name, round(steps / share), "default", None) for share in arguments.shares]
    return ours + [(name, steps, label, node) for label, node in rivals.items()]


def judge(runs: list[Run]) -> None:
    tuned = max((run for run in runs if run.label.startswith("AdamW")), key=lambda run: run.psnr)
    for rival in tuned, *(run for run in runs if run.label == "peer"):
        times = [r.seconds for r in runs if r.label == "default" and r.psnr >= rival.psnr]
        verdict = (
            f"reached {rival.seconds / min(times):.1f} times sooner" if times else "not reached"
        )
        print(f"{rival.network}, {rival.label}: {verdict}")


def warm_up(data: list[str]) -> None:
    """Load the libraries and kernels before anything is timed."""
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    train(data, "Compact", 2, "", None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs=2)
    parser.add_argument("--networks", nargs="+", default=list(NETWORKS), choices=NETWORKS)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--rates", nargs="+", type=float, help="AdamW's, in place of the four")
    parser.add_argument(
        "--shares", nargs="+", type=float, default=[8, 6, 4, 3, 2], help="4 is a quarter of --steps"
    )
    parser.add_argument("--peer", action="store_true", help="also pytorch-optimizer's SOAP")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    print(f"{hardware()}\n| Network | Recipe | Steps | PSNR | Seconds |\n|---|---|---|---|---|")
    jobs = [job for name in arguments.networks for job in runs_of(name, arguments)]
    with get_context("spawn").Pool(arguments.jobs, warm_up, [arguments.data]) as pool:
        runs = pool.starmap(partial(train, arguments.data), jobs, chunksize=1)
    for name in arguments.networks:
        judge([run for run in runs if run.network == name])


if __name__ == "__main__":
    main()
