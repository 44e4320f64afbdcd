"""From files to files."""

from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

from srforge.dataset.sources.finding import Files
from srforge.dataset.sources.options import Numbers, assuming
from srforge.distributed import World
from srforge.errors import BadFileError, is_out_of_memory
from srforge.files.overwrite import refuse_overwriting
from srforge.inference.archive import by_own_folders, is_archive, write_archive
from srforge.inference.destination import Destination
from srforge.inference.jobs.job import Job, Outcome
from srforge.inference.outputs import saving
from srforge.inference.predictor import Predictor
from srforge.inference.samples import Source, find_samples


class Results(list[Path]):
    """The result files. `kept` of them were left as an earlier call had made them."""

    kept = 0


class UnfinishedError(BadFileError):
    """Some samples have no result. `failures` has the error of each, and `results` the others'."""

    failures: Mapping[str, Exception] = {}
    results = Results()


def predict(
    predictor: Predictor,
    source: Source,
    destination: str | Path,
    progress: Callable[[float, int], object] | None = None,
    *,
    save: str | None = None,
    threshold: float | None = None,
    format: str | None = None,
    quality: int | None = None,
    cog: bool = False,
    value_scale: Numbers = None,
    value_offset: Numbers = None,
    nodata: float | None = None,
    overwrite: bool = False,
    world: World | None = None,
) -> Results:
    """Save the predictor's result for each sample of `source`, and return the result files.

    Results keep their input's bit depth, bands, alpha, no-data, coordinates and metadata. Each file
    appears whole or not at all, and no input is ever replaced. A sample that fails does not stop
    the others: `UnfinishedError` lists them all at the end. One that is already done is skipped.

    Args:
        predictor: The model and how to run it.
        source: An image or a tree of folders of images. For a model of several images, a folder
            with a subfolder for each, or `{field: file or folder}`. For frames or bands, the
            folder of one sample or a folder above such folders.
        destination: A folder, or for one sample a file. Results are named after their inputs.
            Bands become a folder with a file for each. A `.zip` file gets all results, or none.
        progress: Called with the number of samples done, in fractions, and their total.
        save: `classes`, which a model of classes gives unless told otherwise, or their
            `probabilities`, or the `uncertainty` of either kind of model.
        threshold: The probability from which a map says yes, in place of the model file's.
        format: A suffix such as `jpg`. By default, a format that holds the result exactly.
        quality: From 1 to 100, for `jpg` (95) and `webp` (without loss).
        cog: Write Cloud Optimized GeoTIFFs.
        value_scale, value_offset, nodata: What the numbers mean in images that do not say so,
            where that is not what they meant in training.
        overwrite: Do every sample again, and replace even files that SR-Forge did not write, or
            that have changed since. Without it, such a file stops the call before anything is
            written.
        world: The processes that share the samples, each of which must make this call. All get
            the same answer, and `progress` counts a process's own share.
    """
    path = Path(destination).expanduser()
    predictor, stored = saving(predictor, save, threshold)
    fields = {
        field: assuming(spec, value_scale, value_offset, nodata) if spec.kind == "image" else spec
        for field, spec in predictor.file_fields().items()
    }
    samples, single = find_samples(source, fields, path)
    samples = by_own_folders(samples) if is_archive(path) else samples

    def save_in(place: Path, sharers: World | None = None) -> Results:
        where = Destination(place, samples, single, format, quality, cog)
        job = Job(predictor, fields, stored, where, overwrite)
        return _save(job, samples, single, progress, sharers or World())

    if not is_archive(path):
        return save_in(path, world)
    (world or World()).on_main(lambda: write_archive(path, save_in, overwrite))
    return Results([path])


def _save(
    job: Job,
    samples: Mapping[str, Files],
    single: bool,
    progress: Callable[[float, int], object] | None,
    world: World,
) -> Results:
    if not single:  # A single sample's files are all checked at its first tile.
        at_risk = (name for name in samples if job.destination.may_clash(name, job.overwrite))
        clashes = (path for name in at_risk for path in job.replaced_paths(name, samples[name]))
        world.on_main(lambda: refuse_overwriting(clashes, job.overwrite))
    # Samples whose results could get one name go to one rank, and one after the other.
    groups = job.destination.namesakes()[world.rank :: world.size]
    rounds = [
        {name: samples[name] for name in each if name is not None} for each in zip_longest(*groups)
    ]

    def save_share() -> tuple[dict[str, Outcome], set[str]]:
        with closing(job.run(rounds)) as steps:
            for done in steps:
                if progress:
                    progress(done, sum(map(len, groups)))
        return job.outcomes, job.kept

    shares = world.on_each(save_share)
    outcomes = {name: outcome for share, _ in shares for name, outcome in share.items()}
    kept = set[str]().union(*(names for _, names in shares))
    results, failures = Results(), {}
    for name in samples:
        if isinstance(outcome := outcomes[name], Exception):
            failures[name] = outcome
        else:
            results += outcome
            results.kept += len(outcome) * (name in kept)
    if failures:
        raise _unfinished(failures, samples, results)
    return results


def _unfinished(
    failures: Mapping[str, Exception], samples: Mapping[str, Files], results: Results
) -> UnfinishedError:
    lines = [f"{len(failures)} of {len(samples)} have no result:"]
    for name, failure in failures.items():
        path = next(iter(samples[name].values()))[0]
        problem = "Out of memory. Lower --tile." if is_out_of_memory(failure) else str(failure)
        lines.append(f"  {problem}" if str(path) in problem else f"  {path}: {problem}")
    if results:
        lines.append("The others are done, and the same command again does only what is missing.")
    error = UnfinishedError("\n".join(lines))
    error.failures, error.results = failures, results
    return error
