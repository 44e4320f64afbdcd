"""What users call, through each interface: python -m benchmarks.interfaces [--quick] [PART ...]

A cell holds the seconds for a small input, a usual one, and one ten times as large. Each is one
call, after a warm-up on the small input. The command line is timed as a whole process, and its peak
memory is that for the usual and for the large input. Growth is the worst from usual to large among
the interfaces inside a process, where 10 is linear.
"""

import argparse
import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks import interface_cases as cases
from benchmarks.interface_cases import OUT, Case, Size
from benchmarks.timing import hardware, print_table, race

FEW = [Size(files, 322, 482) for files in (2, 13, 130)]
MANY = [Size(files, 322, 482) for files in (3, 53, 530)]
PIXELS = [Size(1, 202, 310), Size(1, 1262, 1906), Size(1, 3990, 6026)]
QUICK = [Size(1, 58, 74), Size(27, 58, 74)]

# For each part, its rows: a label, the maker of a case, and the sizes, if the work has any.
PARTS: dict[str, list[tuple[str, Callable[..., Case], Sequence[Size]]]] = {
    "check": [("check", cases.check, MANY)],
    "train": [("train", cases.train, MANY)],
    "test": [("test", cases.test, FEW)],
    "predict": [("predict", cases.predict, sizes) for sizes in (FEW, PIXELS)],
    "score": [("score", cases.score, sizes) for sizes in (MANY, PIXELS)],
    "report": [
        ("score, with a report", partial(cases.score, report=True), sizes)
        for sizes in (MANY, PIXELS)
    ],
    "methods": [("score, three methods", partial(cases.score, methods=3), MANY)],
    "stats": [("mean, deviation and range", cases.statistics, MANY)],
    "export": [("export", cases.export, [])],
    "init": [("init", cases.init, [])],
    "demo": [("demo", cases.demo, [])],
}
HEADER = ["Work", "Input", "Python, s", "Config, s", "Command, s", "Growth", "Peak, MiB"]

# getrusage would count this process's memory too, since a child inherits its parent's peak.
_COMMAND = """
import sys
from srforge.cli import main
status = main()
if sys.platform == "linux":
    print(*(line for line in open("/proc/self/status") if "VmHWM" in line), file=sys.stderr)
sys.exit(status)
"""
_IMPORT = """
import time, torch
start = time.perf_counter()
import srforge.metrics
print(time.perf_counter() - start)
"""


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that a job takes with nothing in `OUT`, and what it returns."""
    shutil.rmtree(OUT, ignore_errors=True)
    start = time.perf_counter()
    returned = job()
    return time.perf_counter() - start, returned


def measure(label: str, case: Case) -> dict[str, float]:
    """The seconds of each interface that offers the case, and the command's peak MiB."""
    figures, results = {}, []
    for name, job in ("python", case.python), ("config", case.config):
        if job is not None:
            figures[name], text = timed(job)
            results.append(case.result(str(text)))
    if case.command is not None:
        figures["command"], done = timed(partial(python, "-c", _COMMAND, *case.command))
        results.append(case.result(done.stdout))
        if sys.platform == "linux":
            figures["peak"] = int(done.stderr.split()[-2]) // 1024
    if not len(results[0]):
        raise SystemExit(f"{label} gave no result.")
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], rtol=0, atol=1e-4, err_msg=label)
    return figures


def row(label: str, make: Callable[..., Case], sizes: Sequence[Size]) -> list[str]:
    # Training draws its progress on standard error.
    with contextlib.redirect_stderr(io.StringIO()):
        jobs = [make(size) for size in sizes] or [make()]
        if warm_up := jobs[0].python or jobs[0].config:
            timed(warm_up)
        measured = [measure(label, case) for case in jobs]

    def cell(name: str, form: str, among: list[dict[str, float]]) -> str:
        return " / ".join(format(each[name], form) for each in among if name in each)

    seconds = [cell(name, ".2f", measured) for name in ("python", "config", "command")]
    inside = {"python", "config"} & measured[0].keys() if sizes else ()
    ratios = [measured[-1][name] / measured[-2][name] for name in inside]
    growth = f"{max(ratios):.1f}×" if ratios else ""
    return [label, described(sizes), *seconds, growth, cell("peak", "d", measured[-2:])]


def described(sizes: Sequence[Size]) -> str:
    sides = " / ".join(dict.fromkeys(f"{size.height}×{size.width}" for size in sizes))
    counts = " / ".join(dict.fromkeys(str(size.files) for size in sizes))
    return sides if counts in ("", "1") else f"{counts} files of {sides}"


def start_rows(quick: bool) -> Iterator[list[str]]:
    rounds = 1 if quick else 3
    shown = race({"help": partial(python, "-m", "srforge", "--help")}, seconds=0, rounds=rounds)
    yield ["`--help`", "", "", "", f"{shown['help']:.2f}", "", ""]
    imported = np.median([float(python("-c", _IMPORT).stdout) for _ in range(rounds)])
    yield ["`import srforge.metrics`, after torch", "", f"{imported:.2f}", "", "", "", ""]


def rows(parts: Sequence[str], quick: bool) -> Iterator[list[str]]:
    for part in parts:
        if part == "start":
            yield from start_rows(quick)
        elif quick:
            label, make, sizes = PARTS[part][0]
            yield row(label, make, sizes and QUICK)
        else:
            yield from (row(*each) for each in PARTS[part])


def main() -> None:
    known = ["start", *PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(known))
    parser.add_argument("--quick", action="store_true", help="tiny inputs, and no demo")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: the parts are {', '.join(known)}")
    parts = options.parts or [part for part in known if not (options.quick and part == "demo")]
    print(hardware())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print_table(HEADER, rows(parts, options.quick))


if __name__ == "__main__":
    main()
