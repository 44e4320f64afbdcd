"""Time rivals in turn, so that a busy moment slows them all, and print the results."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

LONG_SECONDS = 15


def race(
    rivals: Mapping[str, Callable[[], object]],
    seconds: float = 1.0,
    rounds: int = 5,
    device: str = "cpu",
) -> dict[str, float]:
    """The median seconds per call of each rival, after a warm-up.

    In each round every rival runs for about `seconds / rounds`, and at least once. One that
    takes longer than `LONG_SECONDS` on a CPU is timed by its first call alone.
    """

    def clock(function: Callable[[], object], calls: int) -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    calls = {}
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for name, function in rivals.items():
        if (first := clock(function, 1)) > LONG_SECONDS and device == "cpu":
            times[name].append(first)
        else:
            calls[name] = max(1, min(5000, int(seconds / rounds / clock(function, 1))))
    for _ in range(rounds):
        for name, count in calls.items():
            times[name].append(clock(rivals[name], count))
    return {name: statistics.median(each) for name, each in times.items()}


def hardware(device: str = "cpu") -> str:
    """The machine and the version of torch, to stand above a table."""
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(names, platform.processor())} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} of {os.cpu_count()} cores, torch {torch.__version__}"
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table row by row, with floats to three significant digits."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (f"{float(f'{c:.3g}'):g}" if isinstance(c, float) else str(c) for c in row)
        print(f"| {' | '.join(cells)} |", flush=True)
