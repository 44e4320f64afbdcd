"""Patch sampling, large sets, indexing, memory past the budget, and dataset statistics.

Run as `python -m benchmarks.datasets [--quick] [--large]`.
"""

import argparse
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage.data import astronaut
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.timing import hardware, print_table, race
from srforge.dataset import Dataset, ImageFolders, LazyDataset, TrainingBatches, stats
from srforge.transform import GaussianBlur, GaussianNoise, JpegCompression, Resize

BATCH, PATCH, SCALE = 16, 96, 2
PAIR_NAMES = (("big", ""), ("small", "x1"))
CONFIG = """\
data: hr
model: {_target: Compact, params: {scale: 2}, io: {inputs: {image: lr}, outputs: sr}}
dataset:
  training: {_target: ImageFolders, params: {folders: {hr: "${data}"}, scale: 2}}
  validation: {_target: ImageFolders, params: {folders: {hr: hr, lr: lr}}}
loss: {_target: L1, io: {inputs: {x: sr, y: hr}}}
hooks: [{_target: leave.Leave}]
training: {epochs: 10, steps_per_epoch: 100, patch_size: 48}
"""
LEAVE = """\
import os
from srforge.training import Hook

class Leave(Hook):
    def on_post_step(self, ctx):
        os._exit(0)
"""


def write_photographs(root, count, width, height):
    """Enlarged photographs with grain, so that they compress about as real ones do."""
    base = np.asarray(Image.fromarray(astronaut()).resize((width, height), Image.BICUBIC))
    generator = np.random.default_rng(0)
    for field in ("hr", "lr"):
        (root / field).mkdir()
    for number in range(count):
        grainy = (base + generator.normal(0, 3, base.shape)).clip(0, 255).astype(np.uint8)
        hr = Image.fromarray(grainy)
        hr.save(root / f"hr/{number}.png")
        hr.reduce(SCALE).save(root / f"lr/{number}.png")


class DecodeAndCrop(torch.utils.data.Dataset):
    """The usual training set: decode both files, crop, flip and turn."""

    def __init__(self, root):
        self.root, self.count = root, len(list((root / "hr").iterdir()))

    def __len__(self):
        return self.count

    def whole(self, index):
        return [np.array(Image.open(self.root / f"{field}/{index}.png")) for field in ("hr", "lr")]

    def __getitem__(self, index):
        hr, lr = self.whole(index)
        top, left = (random.randrange(side - PATCH // SCALE + 1) for side in lr.shape[:2])
        turns, step = random.randrange(4), random.choice((1, -1))
        patches = {}
        for field, image, ratio in (("hr", hr, SCALE), ("lr", lr, 1)):
            side = PATCH // SCALE * ratio
            patch = np.rot90(image[top * ratio :, left * ratio :][:side, :side], turns)[::step]
            patches[field] = torch.from_numpy(patch.transpose(2, 0, 1).copy()).float() / 255
        return patches


def endless(batches):
    for epoch in itertools.count():
        batches.set_epoch(epoch)
        yield from batches


def batches_per_second(batches, seconds, device):
    """Over a long stretch, since both sides prepare several batches at a time."""
    next(batches)
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        next(batches)
        count += 1
    if device == "cuda":
        torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def sampling(root, seconds):
    usual = DecodeAndCrop(root)
    pairs = ImageFolders({"hr": root / "hr", "lr": root / "lr"}, SCALE)
    for field, image in zip(("hr", "lr"), usual.whole(0), strict=True):
        torch.testing.assert_close(pairs[0][field], torch.from_numpy(image).permute(2, 0, 1) / 255)
    in_place = {"inputs": {"image": "lr"}}
    degradations = [
        GaussianBlur([0.2, 2.0]).set_io({"inputs": {"image": "hr"}, "outputs": "lr"}),
        Resize(1 / SCALE).set_io(in_place),
        GaussianNoise([0.0, 0.05]).set_io(in_place),
        JpegCompression([30, 95]).set_io(in_place),
    ]
    degraded = ImageFolders({"hr": root / "hr"}, transforms=degradations)
    workers = min(os.cpu_count(), 8)
    sampler = RandomSampler(usual, replacement=True, num_samples=10**9)
    loader = DataLoader(usual, BATCH, sampler=sampler, num_workers=workers)
    peer = batches_per_second(iter(loader), 5 * seconds, "cpu")
    yield f"DataLoader, Pillow, {workers} workers", 0.0, peer, 1e3 / peer, 1.0
    cases = {
        "in memory": (pairs, {}),
        "memory-mapped": (pairs, {"memory_budget": 0}),
        "degraded on the fly, no workers": (degraded, {}),
    }
    if torch.cuda.is_available():
        cases["on the GPU"] = pairs, {"device": "cuda"}
    for name, (dataset, options) in cases.items():
        batches = TrainingBatches(dataset, BATCH, steps_per_epoch=1000, patch_size=PATCH, **options)
        decoding = elapsed(batches.prepare)
        rate = batches_per_second(endless(batches), seconds, batches.device.type)
        yield f"TrainingBatches, {name}", decoding, rate, 1e3 / rate, rate / peer


def linked(root, count):
    """A set of any size, whose files are hard links to a few photographs."""
    originals, folder = sorted((root / "hr").iterdir()), root / f"links{count}"
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.png").hardlink_to(originals[number % len(originals)])
    return folder


def start_up(root, counts):
    """From the command to the end of its first step, at which a hook leaves."""
    (root / "train.yaml").write_text(CONFIG)
    (root / "leave.py").write_text(LEAVE)
    for count in counts:
        folder, times = linked(root, count), []
        for run in range(2):
            command = [sys.executable, "-m", "srforge", "train", "train.yaml", f"data={folder}"]
            command += ["--out", f"run{count}_{run}"]
            options = {"cwd": root, "env": os.environ | {"TMPDIR": str(root)}, "check": True}
            times.append(elapsed(partial(subprocess.run, command, **options)))
        shutil.rmtree(folder)
        yield count, *times


def large_set(root, count, seconds):
    """Each row makes one pass over the set, or part of one."""
    data = ImageFolders({"hr": linked(root, count)}, SCALE)
    data.problems()

    def loader(**options):
        return TrainingBatches(data, BATCH, patch_size=PATCH, spill_dir=root, **options)

    def one_pass(name, batches, most=None, step=0.0):
        waits, running = [], iter(batches)
        for _ in range(min(len(batches), most or len(batches))):
            waits.append(elapsed(partial(next, running)))
            time.sleep(step)
        return name, 1e3 * float(np.mean(waits[1:]))

    streamed = one_pass("decoded for each use", loader(memory_budget=0, scratch_budget=0), 20)
    yield streamed
    step = 1.25 * streamed[1] / 1e3
    name = f"the same, beside steps of {1e3 * step:.0f} ms that leave the CPU free"
    yield one_pass(name, loader(memory_budget=0, scratch_budget=0), 20, step)
    yield one_pass("first pass, decoded into scratch", loader())
    yield one_pass("first pass of a resumed run", resumed := loader())
    yield "later passes", 1e3 / batches_per_second(endless(resumed), seconds, "cpu")


def large_sets(quick, seconds):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_photographs(root, 4, 480, 320)
        header = ["Photographs of 480×320", "srforge train to its first step, s", "Again, s"]
        print_table(header, start_up(root, [8] if quick else [100, 5000, 50_000]))
        count = 48 if quick else 1200
        title = f"{BATCH} patches of {PATCH} from {count} photographs of 480×320"
        print_table([title, "Wait for a batch, ms"], large_set(root, count, seconds))


def elapsed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def indexing(root, files):
    Image.new("L", (4, 4)).save(root / "tiny.png")
    tiny = (root / "tiny.png").read_bytes()
    names = [f"{field}/{n}{end}.png" for n in range(files // 2) for field, end in PAIR_NAMES]
    names += [f"scenes/{n // 20}/{kind}{n % 20}.png" for n in range(files // 2) for kind in "LQ"]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(tiny)
    builders = {
        "ImageFolders": lambda: ImageFolders({field: root / field for field, _ in PAIR_NAMES}),
        "LazyDataset": lambda: LazyDataset(root / "scenes", {"lrs": "L*", "qms": "Q*"}),
    }
    for name, build in builders.items():
        dataset = build()
        headers = elapsed(dataset.problems)
        assert not dataset.problems()
        assert sum(len(dataset.sources(index)) for index in range(len(dataset))) == files
        yield name, files, elapsed(build), headers


class Blank(Dataset):
    """Images of 3 MiB."""

    random = False

    def __init__(self, count):
        super().__init__()
        self.count = count

    def __len__(self):
        return self.count

    def load(self, index):
        return {"hr": torch.full((3, 1024, 1024), index % 256, dtype=torch.uint8)}


def peak_mebibytes():
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:") + 1]) // 1024


def added_peak(mebibytes, budget, scratch_budget):
    before = peak_mebibytes()
    options = {"steps_per_epoch": mebibytes, "patch_size": PATCH, "memory_budget": budget << 20}
    for _ in TrainingBatches(
        Blank(mebibytes // 3), BATCH, scratch_budget=scratch_budget, **options
    ):
        pass
    return peak_mebibytes() - before


def memory(sizes, budget):
    for size in sizes:
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            peaks = [fresh.submit(added_peak, size, budget, room).result() for room in (None, 0)]
        yield size, budget, *peaks


def pooled_moments(data):
    total = squares = count = 0
    for entry in data:
        values = entry["x"].double().flatten(1)
        total, squares = total + values.sum(1), squares + values.square().sum(1)
        count += values.shape[1]
    return torch.cat([total / count, (squares / count - (total / count) ** 2).sqrt()])


def plain_report(data):
    finite = [entry["x"].isfinite().sum().item() for entry in data]
    lows, highs = zip(*(entry["x"].aminmax() for entry in data), strict=True)
    return [sum(finite), min(lows).item(), max(highs).item()]


def our_report(data):
    summary = stats.field_report(data, ["x"], log=False)["x"]
    return [summary.elements - summary.non_finite, summary.min, summary.max]


def our_moments(data):
    found = stats.channel_mean_std(data, "x")
    return found.mean + found.std


def our_range(data):
    found = stats.value_range(data, "x")
    return [found.low, found.high]


def statistics(entries, side, seconds):
    data = [
        {"x": torch.rand(3, side, side), "m": torch.rand(1, side, side) > 0.2}
        | {f"y{k}": torch.randint(k, (1, side, side)) for k in (2, 19, 150)}
        for _ in range(entries)
    ]
    cases = {
        f"class_counts, {k} classes": (
            lambda k=k: stats.class_counts(data, f"y{k}", k),
            "torch.bincount",
            lambda k=k: sum(e[f"y{k}"].flatten().bincount(minlength=k) for e in data),
        )
        for k in (2, 19, 150)
    }
    cases["class_counts, masked"] = (
        lambda: stats.class_counts(data, "y2", mask_field="m"),
        "torch.bincount",
        lambda: sum(entry["y2"][entry["m"]].bincount() for entry in data),
    )
    cases["channel_mean_std"] = (
        lambda: our_moments(data),
        "float64 sums in torch",
        lambda: pooled_moments(data),
    )
    cases["value_range"] = (
        lambda: our_range(data),
        "numpy.percentile",
        lambda: np.percentile(torch.cat([e["x"].flatten(1) for e in data], 1), (1, 99), axis=1),
    )
    cases["field_report"] = (
        lambda: our_report(data),
        "isfinite, aminmax",
        lambda: plain_report(data),
    )
    cases["mask_coverage"] = (
        lambda: stats.mask_coverage(data, "m"),
        "torch.mean",
        lambda: [entry["m"].float().mean().item() for entry in data],
    )
    for name, (ours, peer_name, peer) in cases.items():
        np.testing.assert_allclose(np.asarray(ours()), np.asarray(peer()), rtol=0, atol=1e-3)
        times = race({"ours": ours, "peer": peer}, seconds)
        yield (
            name,
            1e3 * times["ours"],
            peer_name,
            1e3 * times["peer"],
            times["peer"] / times["ours"],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--large", action="store_true", help="only start-up and large sets")
    given = parser.parse_args()
    quick = given.quick
    seconds = 0.05 if quick else 2.0
    print(hardware())
    large_sets(quick, seconds)
    if given.large:
        return
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        count, width, height = (2, 200, 120) if quick else (16, 2040, 1356)
        write_photographs(root, count, width, height)
        title = f"{BATCH} patches of {PATCH} from {count} PNG pairs of {width}×{height}"
        header = [title, "Decoding once, s", "Batches/s", "ms per batch", "Speed-up"]
        print_table(header, sampling(root, seconds))
        header = ["Indexing", "Files", "Listing and pairing, s", "Checking every header, s"]
        print_table(header, indexing(root, 200 if quick else 100_000))
    if Path("/proc/self/status").exists():
        header = ["Decoded images, MiB", "Budget, MiB", "Added peak memory, MiB", "Without scratch"]
        print_table(header, memory([30], 6) if quick else memory([600, 2400], 256))
    entries, side = (2, 64) if quick else (40, 512)
    header = [f"{entries} entries of {side}×{side}", "Ours, ms", "Peer", "Peer, ms", "Speed-up"]
    print_table(header, statistics(entries, side, seconds))


if __name__ == "__main__":
    main()
