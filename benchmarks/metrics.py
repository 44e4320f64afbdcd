"""Time the public metric classes beside their peers, after checking that they agree.

python -m benchmarks.metrics [--device cuda] [--quick] [--only ssim,errors]
"""

import argparse
import ctypes
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import metric_cases
from benchmarks.metric_cases import Case
from benchmarks.timing import hardware, print_table, race
from srforge.metrics import L1, MSE, PSNR, SSIM, F1Score

STARTUP = """
import time, torch
x = torch.rand(1, 1, 16, 16, device={device!r})
start = time.perf_counter()
from srforge.metrics import L1, SSIM
imported = time.perf_counter()
L1()(x=x, y=x).mean_raw(), SSIM()(x=x, y=x).mean_raw()
print(imported - start, time.perf_counter() - imported)
"""


def extra_bytes(function, device):
    """How far one call raises the memory in use, or None where that cannot be measured."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return None

    def status(key):
        return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def check_agreement(case: Case):
    ours = case.ours()
    for name, peer in case.peers.items():
        for found, wanted in zip(ours, peer(), strict=True):
            found, wanted = found.detach().double(), wanted.detach().double()
            error = ((found - wanted).norm() / wanted.norm()).item()
            assert error < case.tolerance, f"{case.work} differs from {name} by {error:.1e}"


def timed_row(case, times):
    ours, peers = times["ours"], {name: times[name] for name in case.peers if name in times}
    return [
        case.work,
        "×".join(map(str, case.shape)),
        ours * 1e3,
        "; ".join(f"{name} {float(f'{time * 1e3:.3g}'):g}" for name, time in peers.items()),
        f"{min(peers.values()) / ours:.1f}×",
        f"{times['masked'] / ours - 1:+.0%}" if case.masked else "",
    ]


def rows(cases, device, seconds):
    for case in cases:
        check_agreement(case)
        rivals = {"ours": case.ours, **case.peers}
        rivals |= {"masked": case.masked} if case.masked else {}
        times = race(rivals, seconds, rounds=7 if seconds > 0.1 else 1, device=device)
        fastest = min(case.peers, key=times.__getitem__)
        extra = [extra_bytes(rivals[name], device) for name in ("ours", fastest)]
        memory = "" if None in extra else " / ".join(f"{e / case.image_bytes:.1f}" for e in extra)
        yield [*timed_row(case, times), memory]


def recorded(function):
    """A function that replays `function` as a CUDA graph, as the trainer does with a step."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


def graph_rows(cases, seconds):
    for case in cases:
        (time,) = race({"ours": recorded(case.ours)}, seconds, device="cuda").values()
        yield case.work, "×".join(map(str, case.shape)), time * 1e3


def overhead(device, seconds):
    x, y = torch.rand(2, 1, 1, 12, 12, device=device)
    metrics = [L1(), MSE(), PSNR(), SSIM(), F1Score()]
    calls = {metric.name: lambda metric=metric: metric(x=x, y=y) for metric in metrics}
    times = race(calls, seconds, rounds=9, device=device)
    print_table(["A call on 1×1×12×12", *times], [["µs", *(t * 1e6 for t in times.values())]])
    command = [sys.executable, "-c", STARTUP.format(device=device)]
    runs = [subprocess.run(command, capture_output=True, check=True).stdout for _ in range(3)]
    importing, first_calls = min((tuple(map(float, run.split())) for run in runs), key=sum)
    print(f"\nAfter torch: import {importing:.2f} s, first L1 and SSIM {first_calls:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="small inputs: only see that it runs")
    parser.add_argument("--only", default=",".join([*metric_cases.GROUPS, "overhead"]))
    parser.add_argument("--seconds", type=float, default=0.7, help="for each rival in each row")
    options = parser.parse_args()
    seconds, chosen = 0.01 if options.quick else options.seconds, options.only.split(",")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # Or the peers' SSIM is too coarse to agree.

    start = time.perf_counter()
    print(hardware(options.device))
    sizes = metric_cases.Sizes.on(options.device, options.quick)

    def cases(names):
        for name in names:
            yield from metric_cases.GROUPS[name](sizes) if name in chosen else ()

    header = ["Work", "Input", "Ours, ms", "Peers, ms", "Lead", "With a mask"]
    eager = rows(cases(metric_cases.GROUPS), options.device, seconds)
    print_table([*header, "Extra images, ours / peer"], eager)
    if "overhead" in chosen:
        overhead(options.device, seconds)
    if options.device == "cuda":
        replayed = graph_rows(cases(["criterion", "corrected"]), seconds)
        print_table(["Replayed as a CUDA graph", *header[1:3]], replayed)
    print(f"\nTook {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
