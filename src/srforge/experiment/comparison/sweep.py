"""Train every variant of a config with several seeds, and compare them."""

import gc
import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import sleep
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout

from srforge.distributed import World
from srforge.errors import BadFileError, BadValueError, UserError, check_whole
from srforge.evaluation import Evaluation
from srforge.evaluation.results import BASELINE
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.comparison.compare import compare
from srforge.experiment.comparison.sets import Scoring
from srforge.experiment.comparison.variants import folder_name, variants
from srforge.experiment.run.training import has_finished, prepare, train
from srforge.training.signals import sigterm_as_exit
from srforge.training.state.run_folder import RunFolder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 2
_ON_VALIDATION = "dataset.test={validation: '${ref:dataset.validation}'}"


@dataclass(frozen=True)
class Sweep:
    """The folders of each variant's finished runs, their scores, and why each other run failed."""

    runs: dict[str, list[Path]]
    evaluations: list[Evaluation]
    failures: dict[Path, str]


class _Job(NamedTuple):
    variant: str
    overrides: list[str]
    folder: Path
    epochs: int


def sweep(
    config: str | Path,
    overrides: Iterable[str] = (),
    *,
    vary: Iterable[str] = (),
    seeds: int = 1,
    out: str | Path | None = None,
    costs: bool = False,
    **scoring: Any,
) -> Sweep:
    """Check every variant, train each in `out/<variant>/seed<N>`, and `compare` the finished runs.

    The same call again resumes. Calls that run at the same time share the runs, and each returns
    when all are done. A run trains in a process of its own, so that its failure ends no other.

    Args:
        vary: Keys with lists of values, such as `training.lr=[1e-3, 1e-4]`. Every combination runs.
        seeds: How many seeds each variant gets, counted up from its `system.seed`.
        out: By default `runs/<name of the config>-sweep`.
        costs, scoring: As in `compare`. Without test sets, the validation set is scored.
    """
    check_whole("A sweep", "seeds", seeds, 1)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise BadValueError("A sweep needs no torchrun. Start the same command once for each GPU.")
    out = Path("runs", f"{Path(config).stem}-sweep") if out is None else Path(out).expanduser()
    options, overrides, jobs = Scoring(**scoring), list(overrides), list[_Job]()
    named = {name or Path(config).stem: more for name, more in variants(list(vary)).items()}
    refusals, scales, untested, device = dict[str, list[str]](), {}, [], None
    for name, more in named.items():
        changes, folder = [*overrides, *more], out / folder_name(name)
        try:
            first = Experiment(config, changes, folder).system.seed
            seeded = {
                folder / f"seed{n}": [*changes, f"system.seed={n}"]
                for n in range(first, first + seeds)
            }
            run = next(iter(seeded))
            experiment = Experiment(config, seeded[run], run)
            prepare(experiment, World())
            epochs, device = experiment.training.epochs, experiment.system.device
            for run in seeded:
                _refuse_longer(run, epochs)
        except UserError as error:
            refusals.setdefault(str(error), []).append(name)
            continue
        jobs += [_Job(name, each, run, epochs) for run, each in seeded.items()]
        scales[name] = getattr(experiment.model.predicting_part(), "scale", None)
        untested += [name] * (not experiment.dataset_paths()[2:])
        del experiment
    if refusals:
        found = [f"In {'; '.join(names)}:\n{problem}" for problem, names in refusals.items()]
        raise BadValueError("\n\n".join([*found, "Nothing was trained."]))
    options.datasets(scale := options.common_scale(scales))
    options.criterion(scale)

    # Seed by seed, so that every variant has a result as early as can be.
    failures = _share(config, [job for n in range(seeds) for job in jobs[n::seeds]])
    runs: dict[str, list[Path]] = {}
    for job in (job for job in jobs if job.folder not in failures):
        runs.setdefault(job.variant, []).append(job.folder)
    if not runs:
        return Sweep(runs, [], failures)
    methods: dict[str, Any] = runs | {"": BASELINE}
    tested = [_ON_VALIDATION] * bool(untested and not options.on)
    log.info("Testing the runs in %s", out)
    scored = compare(methods, tested, costs=costs, device=device, trust=True, **scoring)
    return Sweep(runs, scored, failures)


def _refuse_longer(run: Path, epochs: int) -> None:
    """`train` takes such a run as finished, but it would stand in the table beside shorter ones."""
    with suppress(BadFileError):  # A damaged run fails alone, in its turn.
        if (state := RunFolder(run).checkpoint()) and (done := state["epochs_done"]) > epochs:
            raise BadValueError(
                f"{run} has trained {done} epochs, more than the {epochs} that are asked for now. "
                f"Set training.epochs={done}, or choose a new --out."
            )


def _share(config: str | Path, jobs: list[_Job]) -> dict[Path, str]:
    """Do each job when no other process holds it, which leaves nothing to do if one has done it."""
    failures, waiting, announced = {}, list(jobs), False
    while waiting:
        before = len(waiting)
        for job in list(waiting):
            with _claim(job.folder) as ours:
                if ours:
                    waiting.remove(job)
                    if failure := _finish(config, job):
                        log.warning("The run in %s has failed: %s", job.folder, failure)
                        failures[job.folder] = failure
        if len(waiting) == before:
            if not announced:
                log.info("Waiting for %d run(s) that other processes are training.", before)
            announced = True
            sleep(_SECONDS_BETWEEN_LOOKS)
    return failures


@contextmanager
def _claim(folder: Path) -> Iterator[bool]:
    """Whether this process has the run to itself. The system frees the lock of one that dies."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        yield False
        return
    try:
        yield not RunFolder(folder).is_busy()  # The run of a killed sweep may still be saving.
    finally:
        lock.release()


def _finish(config: str | Path, job: _Job) -> str | None:
    """Bring a run to its end. Returns what went wrong, if anything."""
    try:
        if has_finished(RunFolder(job.folder).checkpoint(), job.epochs):
            train(config, job.overrides, job.folder)  # It refuses another run, or a diverged one.
            return None
    except UserError as error:
        return str(error)
    log.info("Training %s", job.folder)
    gc.collect()
    torch.cuda.empty_cache()  # What the checks have used is for the run.
    status = _train_apart([f"--out={job.folder}", "--", str(config), *job.overrides])
    ending = f"signal {-status}" if status < 0 else f"exit status {status}"
    return f"its training ended with {ending}; see its output above." if status else None


def _train_apart(arguments: list[str]) -> int:
    """`srforge train`, with this process's modules, and with its results kept off our output."""
    command = [sys.executable, "-P", "-m", "srforge.cli.dependent", "train", *arguments]
    paths = {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    with (
        sigterm_as_exit(),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=os.environ | paths) as child,
    ):
        try:
            return child.wait()
        except BaseException:
            child.terminate()  # It saves its step first.
            child.wait()
            raise
