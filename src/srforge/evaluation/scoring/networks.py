"""Score models on a dataset, sample by sample."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Entry, map_tensors, named_tensors
from srforge.distributed import World, pick_device
from srforge.errors import BadValueError, UserError
from srforge.evaluation.description import described
from srforge.evaluation.results import MEAN_FRAME, MODEL, Evaluation, Result, Seeds, View
from srforge.evaluation.scoring.sharing import Scored, in_turns, shared_among
from srforge.evaluation.scoring.trial import Trial
from srforge.metrics import Criterion

log = logging.getLogger(__name__)

Progress = Callable[[float, int], object] | None


def score_model(
    model: nn.Module,
    dataset: Any,
    criterion: Criterion,
    *,
    postprocessing: Sequence[Callable[[Entry], Entry]] = (),
    title: str = "test",
    device: str | torch.device = "auto",
    progress: Progress = None,
) -> Evaluation:
    """Score each sample as validation does. The model is moved to `device`, in eval mode.

    Where the model enlarges its first input, the bicubic enlargement of that input (of the mean
    frame, for a stack) is scored as well, provided that it is in the target's units.
    """
    trial = Trial(model, dataset, criterion, postprocessing, pick_device(device))
    return score_methods({MODEL: {MODEL: trial}}, title, progress)


@torch.no_grad()
def score_methods(
    rows: Mapping[str, Mapping[str, Trial]],
    title: str,
    progress: Progress = None,
    baseline: bool = True,
    world: World | None = None,
) -> Evaluation:
    """Score methods, each with a named trial for each of its seeds, on the same samples.

    A dataset that several share is read once. The first trial also gives the baseline, and the
    account of the metrics.
    """
    trials = {name: trial for seeds in rows.values() for name, trial in seeds.items()}
    first = next(iter(trials.values()))
    results = {name: Result() for name in trials}
    indices: dict[str, int] = {}
    sums, mixed = torch.zeros(4, dtype=torch.float64), False
    world = shared_among(world, len(first.dataset))

    def score_share() -> Iterator[Scored]:
        nonlocal mixed
        for done, batches in enumerate(_samples(trials, title, world.rank, world.size)):
            batch, index = batches[id(first.dataset)], world.rank + done * world.size
            name, scored = str(batch.name[0]) if batch.name else f"sample {index}", {}
            mixed |= f"{first.reads.get('y')}_stored" in batch
            for method, trial, entry in _predictions(trials, batches, baseline):
                try:
                    scored[method] = trial.criterion(entry).detached()
                except UserError as error:
                    if len(trials) == 1:
                        raise
                    raise BadValueError(f"Cannot score {method} on {name}:\n{error}") from error
                if method not in trials:
                    scored[method] = trial.comparable(scored[method])
                    sums.add_(trial.sums(entry))
            yield name, scored
            if progress:
                progress(done + 1, len(range(world.rank, len(first.dataset), world.size)))

    for index, (name, scored) in enumerate(in_turns(world, score_share)):
        name = f"{name} ({index})" if name in indices else name
        indices[name] = index
        for method, scores in scored.items():
            results.setdefault(method, Result()).add(name, scores)
    sums, mixed = torch.stack(world.gather(sums)).sum(0), any(world.gather(mixed))
    joined = {method: _joined({n: results.pop(n) for n in seeds}) for method, seeds in rows.items()}
    if fair := _fair_baseline(results, len(indices), sums):
        joined[fair] = results[fair]
    # The dataset has scaled the files, so what a protocol would do to integers does not apply.
    about = described(first.criterion, integers=False)
    about["description"] += " Files of another type than most keep their own levels." * mixed
    if fair == MEAN_FRAME:
        about["description"] += " The baseline enlarges the plain mean of the model's input frames."
        if about["name"] == "probav":
            about["description"] += " It is not ESA's baseline, which takes only the clearest."
    shown = {method: next(iter(seeds.values())) for method, seeds in rows.items()}
    return Evaluation(about, joined, title, fair, lambda n: _view(shown, indices[n], bool(fair)))


def _joined(runs: Mapping[str, Result]) -> Result:
    return Seeds(runs) if len(runs) > 1 else next(iter(runs.values()))


@torch.no_grad()
def _view(trials: Mapping[str, Trial], index: int, baseline: bool) -> View | None:
    if not all("x" in trial.reads for trial in trials.values()):
        return None
    first = next(iter(trials.values()))
    (batches,) = _samples(trials, "", index, len(first.dataset))
    made = list(_predictions(trials, batches, baseline))
    predictions = {method: trial.shown(entry) for method, trial, entry in made}
    return first.view(batches[id(first.dataset)], made[0][2], predictions)


def _samples(
    trials: Mapping[str, Trial], title: str, start: int = 0, step: int = 1
) -> Iterator[dict[int, Entry]]:
    """Each sample as every distinct dataset gives it, under that dataset's id."""
    readers = {id(trial.dataset): trial for trial in trials.values()}
    if len({len(trial.dataset) for trial in readers.values()}) > 1:
        sizes = ", ".join(f"{len(trial.dataset)} for {name}" for name, trial in trials.items())
        raise _unlike(f"{title} has different numbers of samples: {sizes}.")
    for batches in zip(*(trial.batches(start, step) for trial in readers.values()), strict=True):
        yield dict(zip(readers, batches, strict=True))


def _predictions(
    trials: Mapping[str, Trial], batches: Mapping[int, Entry], baseline: bool
) -> Iterator[tuple[str, Trial, Entry]]:
    """What each method makes of one sample, one at a time."""
    (leader, first), scales = next(iter(trials.items())), dict[int, str]()
    for method, trial in trials.items():
        batch = batches[id(trial.dataset)]
        if len(trials) > 1:  # A model or a step may work in place.
            batch = Entry(map_tensors(Tensor.clone, batch))
        source = batch.get(trial.model.input_fields()[0])
        entries = trial.predictions(batch, baseline and trial is first)
        target, mask = (entries[MODEL].get(trial.reads.get(key, "")) for key in ("y", "y_mask"))
        own = target, None if all(t.all() for _, t in named_tensors({"": mask})) else mask
        if trial is first:
            scored = own
        elif not all(map(_same, own, scored)):
            raise _unlike(
                f"{method} and {leader} have different targets or masks for {batch.name}."
            )
        if (scale := _scale(source, target)) > 1:
            scales.setdefault(scale, method)
        if len(scales) > 1:
            raise several_scales({name: scale for scale, name in scales.items()})
        for kind, entry in entries.items():
            yield method if kind == MODEL else kind, trial, entry


def _scale(source: Any, target: Any) -> int:
    """A network need not state its own. One whose input is already enlarged seems to have 1."""
    pictures = all(isinstance(each, Tensor) and each.ndim > 3 for each in (source, target))
    return target.shape[-1] // source.shape[-1] if pictures else 1


def _same(ours: Any, theirs: Any) -> bool:
    """But for the rounding of a normalisation that has been undone."""

    def close(a: Tensor, b: Tensor) -> bool:
        a, b = a.float().nan_to_num(), b.float().nan_to_num()
        return torch.allclose(a, b, 0, 1e-5 * float(b.abs().max()) + 1e-6)

    one, other = ([t for _, t in named_tensors({"": each})] for each in (ours, theirs))
    return [t.shape for t in one] == [t.shape for t in other] and all(
        a.equal(b) or close(a, b) for a, b in zip(one, other, strict=True)
    )


def several_scales(scales: Mapping[str, int]) -> UserError:
    found = ", ".join(f"{scale} of {name}" for name, scale in scales.items())
    return BadValueError(f"One table is for one scale, not for {found}. Take them in turn.")


def _unlike(problem: str) -> UserError:
    return BadValueError(
        f"{problem} Their scores would not compare. Give all the same set, with --on NAME=FOLDER "
        "or an override of dataset.test."
    )


def _fair_baseline(enlarged: Mapping[str, Result], images: int, sums: Tensor) -> str | None:
    """The baseline that scored every image, unless its `sums` show it to be in other units."""
    name = next((n for n, r in enlarged.items() if len(r.images) == images and len(r.scores)), None)
    if name is None:
        return None
    # An enlargement keeps the brightness, even where it is hardly nearer than black.
    bias, brightness, error, signal = sums.abs().tolist()
    if bias > 0.5 * brightness and error > 0.8 * signal:
        log.warning("There is no bicubic row: the model's input is not in its target's units.")
        return None
    return name
