"""Score image files against their targets."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from srforge.data import FieldSpec, is_built_in
from srforge.data.colours import IGNORED, Classes, Ignored, class_table
from srforge.dataset.sources.options import Numbers, assuming
from srforge.dataset.threads import read_ahead
from srforge.distributed import World
from srforge.errors import BadFileError, BadValueError
from srforge.evaluation.results import BASELINE, Evaluation, Result
from srforge.evaluation.scoring.listing import (
    LR,
    MASK,
    TARGET,
    Sample,
    each_alone,
    find_samples,
    path_of,
)
from srforge.evaluation.scoring.problems import check_headers, problems_of, together
from srforge.evaluation.scoring.scorer import Scorer
from srforge.evaluation.scoring.sharing import Scored, in_turns, shared_among
from srforge.files import full_scale
from srforge.metrics import Criterion, Metric, MetricScores, traits_of

Place = str | Path


def score(
    predictions: Place | Sequence[Place],
    target: Place | None = None,
    *,
    protocol: str | None = None,
    scale: int | None = None,
    metrics: Criterion | Sequence[Any] | None = None,
    norm: Place | None = None,
    classes: int | Classes = None,
    ignore: int | None = None,
    ignore_colours: Ignored = False,
    mask: Place | None = None,
    lr: Place | None = None,
    max_value: int | None = None,
    value_scale: Numbers = None,
    value_offset: Numbers = None,
    nodata: float | None = None,
    mask_clouds: bool = True,
    allow_missing: bool = False,
    progress: Callable[[float, int], object] | None = None,
    world: World | None = None,
) -> Evaluation:
    """Score one or several sets of predictions against the targets of the same names.

    Each place is a folder of images, one file, a pattern such as `scenes/*/HR.png`, or a folder
    that has a folder of band files, or a Sentinel-2 product, for each sample.

    Args:
        target: Left out, only metrics that need none can score.
        protocol: The name of a protocol; `rgb` unless `metrics` is given.
        scale: The factor of enlargement, for the protocols that need it.
        metrics: Metrics to use instead, or after those of `protocol`. They read `x`, `y` and
            `y_mask`, with white as 1. Those that declare `labels` get the stored class numbers.
        norm: A file of a baseline's PSNR on each image, which adds the protocol's `score`.
        classes, ignore: For the protocol `classes`: their number or names; a label to leave out.
            For labels in colour, `{name: colour}` and `ignore_colours` are as in `ImageFolders`.
        mask: Masks that are zero where nothing is to be scored, as the targets' no-data is not.
        lr: The low-resolution inputs, which add a result for bicubic enlargement.
        max_value: The stored integer that stands for 1, if not the largest of its type.
        value_scale, value_offset, nodata: What the numbers mean in files that do not say so.
        mask_clouds: Leave out the clouds and shadows of a target that is a Level-2A product.
        allow_missing: Score the names that every place has, instead of refusing the others.
        progress: Called with the number of samples done, and their total.
        world: The processes that share the samples. Each makes this call, and gets all the scores.
    """
    listed = [predictions] if isinstance(predictions, str | Path) else predictions
    methods = [str(each) for each in listed]
    if not methods or len({*methods, TARGET, MASK, LR}) < len(methods) + 3:
        raise BadValueError("Name at least one folder or file of predictions, and each only once.")
    if lr is not None and BASELINE in methods:
        raise BadValueError(f"The inputs add a result called {BASELINE}. Write ./{BASELINE}.")
    full_scale(torch.uint8, max_value)
    names, table = class_table(classes if isinstance(classes, Mapping) else None, ignore_colours)
    if table:
        classes, ignore = names, IGNORED if ignore is None and ignore_colours else ignore
    spec = FieldSpec(max_value=max_value, clouds=mask_clouds, colours=table)
    spec = assuming(spec, value_scale, value_offset, nodata)
    scorer = Scorer(protocol, scale, metrics, spec, norm=norm, classes=classes, ignore=ignore)
    scorer.reader.ignore = ignore
    if lr is not None and "classes" in scorer.readings:
        raise BadValueError("Class numbers cannot be enlarged by bicubic. Leave --lr out.")
    extra = {key: place for key, place in ((MASK, mask), (LR, lr)) if place is not None}
    if target is None:
        scorer.without_targets()
    # Without targets, the first predictions name the samples.
    sources = {TARGET: methods[0] if target is None else target, **{m: m for m in methods}, **extra}
    samples, omissions = find_samples(sources, allow_missing)
    rounds = [samples]
    if target is None:
        rounds = [each_alone(samples, source) for source in [*methods, *extra.keys() & {LR}]]
    scorer.samples = [sample for each in rounds for sample in each.values()]
    check_headers(scorer.samples, scorer.slack, scorer.reader, scorer.read, scorer.numbered)

    results = {name: Result() for name in [*methods, *[BASELINE] * (lr is not None)]}
    world = shared_among(world, min(map(len, rounds)))
    rounds = [dict(list(each.items())[world.rank :: world.size]) for each in rounds]
    done = count(1)

    def score_round(named: Mapping[str, Sample]) -> Iterator[Scored]:
        with closing(_stream(scorer, named)) as stream:
            for each in zip(named, stream, strict=True):
                yield each
                if progress:
                    progress(next(done), sum(map(len, rounds)))

    for each in rounds:
        for name, scored in in_turns(world, partial(score_round, each)):
            for method, scores in scored.items():
                results[method].add(name, scores)
    scorer.join(world)
    baseline = None if lr is None else BASELINE
    about = scorer.describe()
    about["description"] = " ".join([about["description"], *omissions])
    return Evaluation(
        about,
        results,
        str(target or ("each method" if methods[1:] else methods[0])),
        baseline,
        lambda name: scorer.view(samples[name]),
        folders=_folders(samples, sources[TARGET]),
    )


def _folders(samples: Mapping[str, Sample], place: Place) -> dict[str, str]:
    """Each target's folder, below the part of `place` that has no wildcard."""
    root = Path(*takewhile(lambda part: "*" not in part, Path(place).expanduser().parts))
    return {n: os.path.relpath(path_of(each, TARGET).parent, root) for n, each in samples.items()}


def _can_share(part: nn.Module) -> bool:
    """Whether threads may run this at once. Others' code may hold state, and networks are large."""
    ours = is_built_in(part) or type(part) is nn.ModuleList
    return ours and not (isinstance(part, Metric) and traits_of(part).network)


def _stream(
    scorer: Scorer, named: Mapping[str, Sample]
) -> Generator[dict[str, MetricScores], None, None]:
    """The scores of each sample, in order. After one bad file, the others are only read."""
    threads, samples = torch.get_num_threads(), list(named.values())

    def score_one(name: str) -> dict[str, MetricScores]:
        return scorer.score(name, named[name], scorer.read(named[name]))

    try:
        # A few files gain more from torch's own threads.
        if len(samples) <= threads or not all(map(_can_share, scorer.criterion.modules())):
            yield from map(scorer.score, named, samples, read_ahead(scorer.read, samples))
            return
        with _one_thread_each():
            yield from read_ahead(score_one, list(named), threads)
    except BadFileError as error:
        raise together([str(error), *problems_of(samples, scorer.read)]) from None


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """With a file on every core, torch's own threads would only spin and take the cores away."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
