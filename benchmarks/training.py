"""The training loop beside hand-written ones: python -m benchmarks.training [--quick] [PART ...]

The parts are cpu, memory, gan, gpu-small and gpu-edsr. T91 is used if SRFORGE_TEST_DATA names the
sample data.
"""

import argparse
import copy
import itertools
import math
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
import yaml
from PIL import Image

from benchmarks.timing import hardware, print_table, race
from srforge import experiment, metrics, models, training
from srforge.dataset import ImageFolders, TrainingBatches
from srforge.tracking import read_history

BATCH = 16
ENLARGED = {"inputs": {"image": "lr"}, "outputs": "sr"}
SCORED = {"inputs": {"x": "sr", "y": "hr"}}
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16}
RATE = 5e-4


def write_photographs(folder, count, height, width):
    """Mosaics of real photographs, which are as hard to decode as photographs of that size."""
    tiles = [getattr(skimage.data, name)()[:300, :400] for name in ("astronaut", "coffee", "cat")]
    generator = np.random.default_rng(0)
    rows, columns = math.ceil(height / 300), math.ceil(width / 400)
    folder.mkdir(parents=True)
    for index in range(count):
        picks = generator.integers(len(tiles), size=(rows, columns))
        mosaic = np.vstack([np.hstack([tiles[pick] for pick in row]) for row in picks])
        Image.fromarray(mosaic[:height, :width]).save(folder / f"{index}.png")
    return folder


def write_config(work, photographs, epochs, steps, patch=48, device="cpu", network="Compact"):
    def folder(path):
        return {"_target": "ImageFolders", "params": {"folders": {"hr": str(path)}, "scale": 2}}

    config = {
        "model": {"_target": network, "params": {"scale": 2}, "io": copy.deepcopy(ENLARGED)},
        "dataset": {"training": folder(photographs), "validation": folder(work / "validation")},
        "loss": {"_target": "L1", "io": copy.deepcopy(SCORED)},
        "training": {"epochs": epochs, "steps_per_epoch": steps, "batch_size": BATCH},
        "system": {"device": device},
    }
    config["training"]["patch_size"] = patch
    # The loops are compared, so both have the optimizer that a plain loop would.
    config["optimizer"] = {"_target": "torch.optim.AdamW", "params": {"lr": RATE}}
    path = Path(tempfile.mkdtemp(dir=work)) / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def our_run(config, overrides=()):
    """Steps per second in the last epoch of `srforge train`, and the mean loss of each epoch."""
    run = experiment.train(config, overrides, out=tempfile.mkdtemp(dir=config.parent))
    history = read_history(run.folder)
    steps = yaml.safe_load(config.read_text())["training"]["steps_per_epoch"]
    return steps / history[-1]["seconds"], [record["training"]["L1"] for record in history]


def plain_run(config, precision="fp32", loader=None):
    """The same for a plain loop: over the same batches, made beforehand, or over `loader`."""
    parts = experiment.Experiment(config)
    model, source, epochs = parts.model, parts.training_batches, parts.training.epochs
    device, steps, dtype = source.device, len(source), PRECISIONS[precision]
    model.to(device)
    # On a CPU the bare loop is the best that one can write; on a GPU it is the usual one.
    fused = True if device.type == "cpu" else None
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=fused)
    schedule = training.WarmupCosine(optimizer)
    schedule.plan(epochs * steps)
    curve = []
    for epoch in range(epochs):
        source.set_epoch(epoch)
        batches = loader or [(batch.lr, batch.hr) for batch in source]
        if device.type == "cuda":
            model.to(memory_format=torch.contiguous_format)
            batches = [(lr.contiguous(), hr.contiguous()) for lr, hr in batches]
            torch.cuda.synchronize()
        losses, started = [], time.perf_counter()
        for lr, hr in itertools.islice(batches, steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                sr = model(lr)
            loss = F.l1_loss(sr.float(), hr)
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        curve.append(torch.stack(losses).mean().item())
        seconds = time.perf_counter() - started
    return steps / seconds, curve


def curve_gap(ours, theirs, limit):
    gap = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    assert gap < limit, f"The loss curves differ: {ours} and {theirs}"
    return f"{gap:.2%}"


class PatchFiles(torch.utils.data.Dataset):
    """The usual dataset: decode a pair of files, and cut one patch from it."""

    def __init__(self, photographs, reduced):
        reduced.mkdir()
        self.pairs = [(reduced / path.name, path) for path in sorted(photographs.glob("*.png"))]
        for lr, hr in self.pairs:
            image = Image.open(hr)
            image.resize((image.width // 2, image.height // 2), Image.Resampling.BICUBIC).save(lr)

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        lr, hr = (np.asarray(Image.open(path)) for path in self.pairs[index % len(self.pairs)])
        top, left = (np.random.randint(side - 23) for side in lr.shape[:2])
        lr, hr = lr[top:, left:][:24, :24], hr[2 * top :, 2 * left :][:48, :48]
        return tuple(torch.tensor(patch).permute(2, 0, 1) / 255 for patch in (lr, hr))


def cpu_rows(work, quick):
    size = (4, 300, 400) if quick else (16, 1356, 2040)
    sets = {"2K photographs": write_photographs(work / "2k", *size)}
    if data := os.environ.get("SRFORGE_TEST_DATA"):
        sets["T91"] = Path(data) / "t91"
    for name, photographs in sets.items():
        config = write_config(work, photographs, 2, 3 if quick else 200)
        runs = [(our_run(config), plain_run(config)) for _ in range(1 if quick else 3)]
        gap = curve_gap(runs[0][0][1], runs[0][1][1], 0.02)
        ours, bare = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
        files = PatchFiles(photographs, work / f"{name} reduced")
        short = write_config(work, photographs, 1, 2 if quick else 100 if name == "T91" else 10)
        loaders = [torch.utils.data.DataLoader(files, BATCH, num_workers=n) for n in (0, 2)]
        usual = max(plain_run(short, loader=loader)[0] for loader in loaders)
        yield name, ours, bare, f"{ours / bare:.0%}", usual, f"{ours / usual:.1f}×", gap


def memory_rows(work, quick):
    resident = []

    class Resident(training.Hook):
        def on_trainer_epoch_finished(self, ctx):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)

    epochs = 4 if quick else 100
    config = write_config(work, work / "small", epochs, 2 if quick else 20)
    parts = experiment.Experiment(config, out=config.parent / "run")
    trainer = parts.get("trainer")
    trainer.hooks.append(Resident())
    trainer.train(epochs, parts.training_batches, parts.validation_batches)
    yield [round(resident[epochs * tenths // 10 - 1]) for tenths in (3, 5, 8, 10)]


def gpu_rows(cases, work, quick):
    plain = {}
    for network, precision, compile in cases:
        steps = 20 if quick else 500 if network == "EDSR" else 1000
        config = write_config(work, work / "small", 2, steps, 96, "cuda", network)
        options = [f"system.precision={precision}", f"system.compile={str(compile).lower()}"]
        ours, curve = our_run(config, options)
        # A compiled run is compared with the plain loop in float32.
        rival = "fp32" if compile else precision
        if (network, rival) not in plain:
            plain[network, rival] = plain_run(config, rival)
        rate, expected = plain[network, rival]
        name = f"{network}, {precision}{', compiled (plain: fp32)' if compile else ''}"
        yield name, ours, rate, f"{ours / rate:.1f}×", curve_gap(curve, expected, 0.1)


def hand_written_gan(model, optimizers, batches):
    generator, discriminator = model.generator, model.discriminator
    losses = []
    for batch in batches:
        discriminator.requires_grad_(False)
        optimizers[0].zero_grad()
        sr = generator(batch.lr)
        loss = F.l1_loss(sr, batch.hr) + 0.005 * F.softplus(-discriminator(sr)).mean()
        loss.backward()
        optimizers[0].step()
        discriminator.requires_grad_(True)
        optimizers[1].zero_grad()
        real, fake = discriminator(batch.hr), discriminator(sr.detach())
        judged = (F.softplus(-real).mean() + F.softplus(fake).mean()) / 2
        judged.backward()
        optimizers[1].step()
        losses.append(loss.detach() + judged.detach())
    return torch.stack(losses).mean()


def gan_row(work, device, steps, features, patch):
    source = ImageFolders({"hr": work / "small"}, scale=2)
    options = {"steps_per_epoch": steps, "patch_size": patch, "device": device}
    batches = list(TrainingBatches(source, BATCH, **options))
    ours = models.GANModel(models.Compact(2), models.UNetDiscriminatorSN(features=features))
    ours.set_io(ENLARGED).to(device)
    theirs = copy.deepcopy(ours)
    optimizers = [
        [torch.optim.AdamW(part.parameters(), 2e-4, fused=True) for part in model.children()]
        for model in (ours, theirs)
    ]
    terms = metrics.GANDiscriminatorLoss(), metrics.GANGeneratorLoss(weight=0.005)
    runner = training.GANTrainingRunner(*optimizers[0], *terms, device=device)
    loss = metrics.L1().set_io(SCORED)
    rivals = {
        "ours": lambda: runner.run_epoch(ours, batches, 0, loss).total_weighted().mean(),
        "hand": lambda: hand_written_gan(theirs, optimizers[1], batches),
    }
    gap = curve_gap([rivals["ours"]().item()], [rivals["hand"]().item()], 0.02)
    seconds = race(rivals, rounds=3 if device == "cuda" else 7, device=device)
    ms = [1000 * seconds[name] / steps for name in rivals]
    return hardware(device), *ms, f"{ms[1] / ms[0]:.2f}×", gap


def gan_rows(work, quick):
    if torch.cuda.is_available():
        yield gan_row(work, "cuda", 10 if quick else 100, 64, 96)
    else:
        yield gan_row(work, "cpu", 1 if quick else 10, 4 if quick else 16, 48)


SMALL = [("Compact", "fp32", False), ("FSRCNN", "fp32", False)]
EDSR = [("EDSR", "fp32", False), ("EDSR", "bf16", True), ("EDSR", "bf16", False)]
GPU_HEADER = ["16 LR patches of 48, steps/s", "Ours", "Plain loop", "Ratio", "Loss gap"]
PARTS = {
    "cpu": (
        cpu_rows,
        ["Compact, steps/s", "Ours", "Bare loop", "Share", "Usual loop", "Ratio", "Loss gap"],
    ),
    "memory": (memory_rows, ["MiB at 30% of the epochs", "50%", "80%", "100%"]),
    "gan": (gan_rows, ["Adversarial step, ms", "Ours", "Hand-written", "Speed", "Loss gap"]),
    "gpu-small": (partial(gpu_rows, SMALL), GPU_HEADER),
    "gpu-edsr": (partial(gpu_rows, EDSR), GPU_HEADER),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    usual = [part for part in PARTS if "gpu" not in part or torch.cuda.is_available()]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_photographs(work / "small", 16, 300, 400)
        write_photographs(work / "validation", 1, 96, 96)
        for part in arguments.parts or usual:
            rows, header = PARTS[part]
            print(f"\n{hardware('cuda' if 'gpu' in part else 'cpu')}")
            print_table(header, rows(work, arguments.quick))


if __name__ == "__main__":
    main()
