"""Any number of runs, model files and checkpoints on the same sets."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from srforge.dataset.base import specs_of
from srforge.distributed import World, pick_device
from srforge.errors import BadValueError
from srforge.evaluation import Evaluation, by_group
from srforge.evaluation.description import described
from srforge.evaluation.results import BASELINE, MODEL, Cost, History
from srforge.evaluation.scoring.costs import cost_of
from srforge.evaluation.scoring.networks import Progress, score_methods
from srforge.evaluation.scoring.trial import Trial
from srforge.experiment.build.parts import Parts, Split
from srforge.experiment.build.scored_units import fit_protocols, scoring_steps, units_caption
from srforge.experiment.comparison.enlarger import Enlarger
from srforge.experiment.comparison.methods import Method, Methods, rows_of
from srforge.experiment.comparison.sets import Scoring, bound
from srforge.experiment.model_file.prediction import load_predictor
from srforge.experiment.run.evaluation import TestedRun, best_epoch
from srforge.inference import Predictor
from srforge.metrics import metrics_in
from srforge.models import Bicubic
from srforge.tracking import read_history

log = logging.getLogger(__name__)

Sets = Iterator[tuple[str, dict[str, Trial], str]]
"""Each set's title, a trial of each run or file, and what the caption should say of its units.

They come one by one, since a run's protocol is fitted to the files of the set that is scored next.
"""


def evaluate_run(
    run: str | Path, overrides: Iterable[str] = (), progress: Progress = None, trust: bool = False
) -> list[Evaluation]:
    """`compare` for one run, under the name `model`."""
    scored = compare({MODEL: run}, overrides, progress=progress, trust=trust)
    return [replace(each, titled=False) for each in scored]


def compare(
    methods: Methods,
    overrides: Iterable[str] = (),
    *,
    costs: bool = False,
    device: str | None = None,
    trust: bool = False,
    progress: Progress = None,
    world: World | None = None,
    **scoring: Any,
) -> list[Evaluation]:
    """Score methods on the same sets, and return an evaluation for each set. No file changes.

    Args:
        methods: Run folders, model files, checkpoints that spandrel knows, or `"bicubic"`. Runs
            that differ only in their seed become one method. A mapping names each method, and
            gives its path or those of its seeds.
        overrides: Changes to every run's config, which is built again unless `on` is given.
        costs: Also count each network's parameters and FLOPs, and time it.
        device: Where to run. By default, where the first run's config says.
        trust: Let configs and model files name more than this package's components.
        progress: Called with the number of a set's samples done, and their total.
        world: The processes that share the samples. Each makes this call, and gets all the scores.
        scoring: `on`, `protocol`, `scale`, `metrics`, `norm`, `classes`, `ignore`, `max_value` and
            `groups`, as in `Scoring`.
    """
    options, (rows, baseline) = Scoring(**scoring), rows_of(methods)
    files = {name: method for seeds in rows.values() for name, method in seeds.items()}
    overrides, runs = list(overrides), dict[str, TestedRun]()
    if options.on and overrides:
        raise BadValueError(
            f"With --on no config is built, so {overrides[0]} would change nothing."
        )
    for name, method in files.items():
        if method.run and not options.on:
            placed = [*overrides, *[f"system.device={device}"] * bool(device)]
            runs[name] = TestedRun(method.run, method.file, placed, trust)
    host = next(iter(runs.values()), None)
    device = host.experiment.system.device if host else device or "auto"
    predictors = {
        name: load_predictor(method.file, device=device, trust=trust)
        for name, method in files.items()
        if name not in runs
    }
    networks = {n: r.parts.network for n, r in runs.items()} | {
        n: p.model for n, p in predictors.items()
    }
    scale = options.common_scale({n: getattr(m, "scale", None) for n, m in networks.items()})
    given = options.datasets(scale)
    evaluations, spent = list[Evaluation](), dict[str, Cost]()
    with host.experiment.locating() if host else nullcontext():
        if given:
            sets = _on_folders(given, predictors, options, scale, device)
        else:
            sets = _on_own_sets(runs, predictors, options, scale, device)
        for title, trials, caption in sets:
            named = {row: {name: trials[name] for name in seeds} for row, seeds in rows.items()}
            scored = score_methods(
                named or {MODEL: trials}, title, progress, baseline or not given, world
            )
            scored.protocol["description"] += caption
            if costs and not evaluations:
                spent = {row: _cost(next(iter(seeds.values()))) for row, seeds in named.items()}
            if not rows:  # Bicubic has stood in as the model, too.
                scored = replace(
                    scored, results={BASELINE: scored.results[BASELINE]}, baseline=None
                )
            scored = replace(scored, histories=_histories(rows), costs=spent, titled=True)
            groups = options.groups or (host and host.experiment.resolver.groups)
            evaluations += by_group(scored, groups or None, f"{title} ")
    return evaluations


def _on_folders(
    datasets: Mapping[str, Any],
    predictors: Mapping[str, Predictor],
    options: Scoring,
    scale: Any,
    device: str,
) -> Sets:
    """Each model file's own steps prepare the images, as in `predict`."""
    unbound = options.criterion(scale)
    assert unbound is not None
    channels = {s.channels for each in predictors.values() for s in each.file_fields().values()}
    for title, dataset in datasets.items():
        if 3 in channels or not predictors:
            dataset.read_as_rgb(("hr", "lr"))
        models: dict[str, Any] = {
            name: Enlarger(name, each, dataset.specs()) for name, each in predictors.items()
        } or {MODEL: Bicubic(scale).set_io({"inputs": {"image": "lr"}, "outputs": "sr"})}
        criterion = bound(unbound, dataset, {"x": "sr", "y": "hr"})
        split = Split((title,), dataset, [], metrics_in(criterion))
        parts = Parts(next(iter(models.values())), criterion, {split.path: split}, None, True)
        fit_protocols(parts, split)
        steps = scoring_steps(parts, split, as_saved=True)
        trials = {
            name: Trial(model, dataset, criterion, steps, pick_device(device), tiled=False)
            for name, model in models.items()
        }
        yield title, trials, units_caption(parts, split)


def _on_own_sets(
    runs: Mapping[str, TestedRun],
    predictors: Mapping[str, Predictor],
    options: Scoring,
    scale: int | None,
    device: str,
) -> Sets:
    """Each run reads the sets as its config says. Other methods borrow those of one run."""
    lender = next((name for name, run in runs.items() if run.reads_plain_images), "")
    if not runs or (predictors and not lender):
        raise BadValueError(
            "No run has test sets of plain images for "
            f"{next(iter(predictors), BASELINE)} to read. Name the sets: --on Set5=FOLDER."
        )
    (leader, first), unbound = next(iter(runs.items())), options.criterion(scale)
    for name, run in runs.items():
        if run.splits.keys() != first.splits.keys():
            raise BadValueError(
                f"{leader} is tested on {', '.join(first.splits)}, but {name} on "
                f"{', '.join(run.splits)}. Name the sets of all: --on Set5=FOLDER."
            )
    judges = dict(runs)
    ways = {
        (described(run.parts.validation_metrics)["description"], "y_mask" in run.compared)
        for run in runs.values()
    }
    if unbound is None and len(ways) > 1:
        log.warning(
            "The runs have different validation metrics, so all are scored with those of %s. "
            "Choose others with --protocol or --metrics.",
            leader,
        )
        judges = dict.fromkeys(runs, first)
    for title in first.splits:
        trials, captions, read = dict[str, Trial](), [], list[tuple[Any, Any]]()
        for name, run in runs.items():
            recipe, own = run.recipe(title), run.splits[title].dataset
            read.append((recipe, own))
            dataset = next(dataset for known, dataset in read if known is recipe or known == recipe)
            metrics = judges[name] if unbound is None else bound(unbound, own, run.compared)
            trials[name], caption = run.trial(title, dataset, metrics, device)
            captions.append(caption)
        for name, predictor in predictors.items():
            lent = trials[lender]
            fields = lent.model.input_fields()[0], lent.model.output_fields()[0], lent.reads["y"]
            model = Enlarger(name, predictor, specs_of(lent.dataset), fields)
            trials[name] = Trial(
                model, lent.dataset, lent.criterion, lent.postprocessing, lent.device, tiled=False
            )
        cut = [f"{r.threshold:g} for {name}" for name, r in runs.items() if r.threshold is not None]
        remark = f" The threshold is instead that of the model file: {', '.join(cut)}."
        yield title, trials, captions[0] + remark * bool(cut)


def _cost(trial: Trial) -> Cost:
    model, (batch,) = trial.model, trial.batches(0, len(trial.dataset))
    if isinstance(model, Enlarger):
        return cost_of(model.predictor.model, model.network_input(batch), trial.device)
    return cost_of(model, batch, trial.device)


def _histories(rows: Mapping[str, Mapping[str, Method]]) -> dict[str, list[History]]:
    found: dict[str, list[History]] = {}
    for row, seeds in rows.items():
        for run in (method.run for method in seeds.values() if method.run and method.is_best):
            with suppress(OSError, ValueError):  # A run can be tested without its curves.
                history = History(read_history(run), best_epoch(run))
                found.setdefault(row, []).append(history)
    return found
