"""What the paths of a comparison are: their names, their runs, and which are seeds of one row."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from srforge.config import load
from srforge.config.tree import at, names_in
from srforge.errors import BadFileError, BadValueError, UserError
from srforge.evaluation.names import distinct_ends, shared_name
from srforge.evaluation.results import BASELINE, MEAN_FRAME
from srforge.experiment.build.run_files import CONFIG, FINGERPRINT, model_files, plain
from srforge.experiment.run.saved_config import MAY_CHANGE, SEEDLESS
from srforge.experiment.run.training import has_finished
from srforge.files.weights import BEST_MODEL, LAST_MODEL, read_description
from srforge.training.state.run_folder import SUMMARY, RunFolder

log = logging.getLogger(__name__)

Place = str | Path
Methods = Place | Sequence[Place] | Mapping[str, Place | Sequence[Place]]

_MODEL_KEYS = "model", "transforms", "postprocessing", "scaling", "incomplete"


@dataclass(frozen=True)
class Method:
    """A file of weights, and the folder of the run that it belongs to, if it lies in one."""

    file: Path
    run: Path | None

    @classmethod
    def at(cls, place: Place) -> "Method":
        path = Path(place).expanduser()
        if path.is_dir():
            if not (path / CONFIG).is_file() or not (path / SUMMARY).is_file():
                raise BadFileError(
                    f"{path} is not a run with a finished epoch. Name the folder of one."
                )
            return cls(path / BEST_MODEL, path)
        if not path.exists():
            raise BadFileError(
                f"{path} does not exist. Name a run, a model file, a checkpoint or bicubic."
            )
        return cls(path, path.parent if _belongs(path, path.parent) else None)

    @property
    def is_best(self) -> bool:
        return self.run is not None and self.file == self.run / BEST_MODEL

    @property
    def label(self) -> str:
        """A path that ends in its name. A run's other files are named after the run too."""
        if self.run is None:
            return os.path.abspath(self.file.with_suffix(""))  # noqa: PTH100
        stem = self.file.stem.removeprefix("model_")
        return os.path.abspath(self.run) + f":{stem}" * (not self.is_best)  # noqa: PTH100


def rows_of(methods: Methods) -> tuple[dict[str, dict[str, Method]], bool]:
    """The named runs of each row, and whether bicubic is among the methods."""
    methods = [methods] if isinstance(methods, str | Path) else methods
    if isinstance(methods, Mapping):
        given = {n: [p] if isinstance(p, str | Path) else list(p) for n, p in methods.items()}
    else:
        given = {str(index): [place] for index, place in enumerate(methods)}
    found = {name: [*map(Method.at, each)] for name, each in given.items() if each != [BASELINE]}
    every = [method for each in found.values() for method in each]
    if not given or not all(given.values()):
        raise BadValueError("Name at least one method to test.")
    files = [method.file.resolve() for method in every]
    for file in (file for file in files if files.count(file) > 1):
        raise BadValueError(f"Two of the methods are {file}. Name each only once.")
    names = dict(zip(every, _short(every, [method.label for method in every]), strict=True))
    rows = found if isinstance(methods, Mapping) else _named(_by_experiment(every))
    for name in rows.keys() & {BASELINE, MEAN_FRAME}:
        raise BadValueError(
            f"{name} is the name of the baseline. Give {rows[name][0].file} another."
        )
    named = {row: {names[method]: method for method in each} for row, each in rows.items()}
    return named, len(found) < len(given)


def _short(methods: Sequence[Method], labels: Sequence[str]) -> list[str]:
    """Files that differ only in their suffix keep it."""
    full = [
        label + method.file.suffix * (labels.count(label) > 1)
        for method, label in zip(methods, labels, strict=True)
    ]
    return distinct_ends([*full, BASELINE])[:-1]


def _named(rows: list[list[Method]]) -> dict[str, list[Method]]:
    shared = [shared_name([method.label for method in row]) for row in rows]
    labels = [
        name if shared.count(name) == 1 else row[0].label
        for name, row in zip(shared, rows, strict=True)
    ]
    return dict(zip(_short([row[0] for row in rows], labels), rows, strict=True))


def _by_experiment(methods: Sequence[Method]) -> list[list[Method]]:
    """Runs that differ in the seed alone. A seed that repeats is a row apart."""
    rows: list[tuple[list[Any], dict[Any, Method]]] = []
    for method in methods:
        marks, seed = _marks(method.run, method.file) if method.run and methods[1:] else ([], None)
        alike = (
            runs for known, runs in rows if any(m in known for m in marks) and seed not in runs
        )
        if (runs := next(alike, None)) is None:
            rows.append((marks, runs := {}))
        runs[seed] = method
    return [list(runs.values()) for _, runs in rows]


def _marks(run: Path, file: Path) -> tuple[list[Any], Any]:
    """Marks of which any one shows a model to be another seed of this one, and this one's seed.

    One is the saved fingerprint. The other is the config as written, in which `${seed}` may also
    stand in a path. It shows nothing if it reads the environment, which is not saved.
    """
    tree = plain(load(run / CONFIG))

    def taken(path: Sequence[Any]) -> Any:
        with suppress(LookupError, TypeError, AttributeError):
            return at(tree, tuple(path[:-1])).pop(path[-1])
        return None

    def setting(key: str) -> Any:
        value = taken(names_in(key))
        alias = re.fullmatch(r"\$\{([\w.]+)\}", str(value))
        return setting(alias[1]) if alias else value

    seed, epochs = setting("system.seed"), setting("training.epochs")
    fingerprints = {key: tree.pop(key) for key in list(tree) if str(key).startswith(FINGERPRINT)}
    for path in MAY_CHANGE:
        taken(path)
    written = None if "oc.env" in str((tree, epochs)) else (tree, epochs)
    stage = file.name, _unfinished(run, epochs) if file.name in (BEST_MODEL, LAST_MODEL) else None
    marks = [(mark, stage) for mark in (fingerprints.get(SEEDLESS), written) if mark]
    # A seed from the environment shows only in the fingerprint.
    return marks, seed if type(seed) is int else fingerprints.get(FINGERPRINT)


def _unfinished(run: Path, epochs: Any) -> int | None:
    """The epochs done, if the run has more to do."""
    with suppress(BadFileError):  # It may have been sent without its checkpoints.
        state = RunFolder(run).checkpoint()
        if state and type(epochs) is int and not has_finished(state, epochs):
            log.warning("%s has trained %d of its %d epochs.", run, state["epochs_done"], epochs)
            return int(state["epochs_done"])
    return None


def _belongs(file: Path, run: Path) -> bool:
    """Whether it is a model file of this run's model, and not only lies in its folder."""
    with suppress(UserError):
        if (run / CONFIG).is_file():
            ours, theirs = read_description(file), read_description([*model_files(run), file][0])
            return all(ours.get(key) == theirs.get(key) for key in _MODEL_KEYS)
    return False
