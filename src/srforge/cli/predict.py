"""`srforge predict`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from srforge.cli.arguments import Numbers, Overrides, Whole
from srforge.cli.output import show
from srforge.progress import progress_bar


def predict(
    model: str,
    input: Path,
    output: Path,
    /,
    *,
    scale: Whole = None,
    save: str | None = None,
    threshold: float | None = None,
    format: str | None = None,
    quality: Whole = None,
    cog: bool = False,
    value_scale: Numbers = None,
    value_offset: Numbers = None,
    nodata: float | None = None,
    tile: Whole = None,
    self_ensemble: bool = False,
    device: str = "auto",
    precision: str = "fp32",
    runtime: str = "auto",
    trust: bool = False,
    overwrite: bool = False,
) -> None:
    """Run a model on images of any size, and save the results.

    Args:
        model: A run folder, a model file, a checkpoint that spandrel knows, or the word bicubic.
        input: An image or a tree of folders. Pairs, frames or bands are laid out as in training.
        output: A folder, a .zip file, or a file for a single result.
        scale: The factor of enlargement, for bicubic.
        save: classes (what a model of classes gives by default), probabilities or uncertainty.
        threshold: The probability from which a map says yes, in place of the model file's.
        format: png, jpg, webp, tif, ... By default, one that holds each result exactly.
        quality: From 1 to 100, for jpg (95) and webp (without loss).
        cog: Write Cloud Optimized GeoTIFFs.
        value_scale: The value of one stored step, in files that give no scale. One, or one a band.
        value_offset: The value of a stored 0, in such files.
        nodata: The no-data value of files that give none.
        tile: The side of a tile in input pixels; 0 runs whole images. Chosen unless given.
        self_ensemble: Average the results of all eight flips and turns.
        device: cpu, cuda, cuda:1, ... By default a CUDA GPU if there is one, else the CPU.
        precision: fp32, or bf16 or fp16, which are faster where the hardware has them.
        runtime: auto hands long jobs on a CPU to OpenVINO, if installed. Or torch, or openvino.
        trust: Let the model file import and run code that is not SR-Forge's own.
        overwrite: Do all again, and replace even files that are not SR-Forge's or have changed.
    """
    from srforge import distributed, experiment

    with distributed.join(device) as world, progress_bar("Predicting") as progress:
        written = experiment.predict(
            model,
            input,
            output,
            scale=scale,
            save=save,
            threshold=threshold,
            format=format,
            quality=quality,
            cog=cog,
            value_scale=value_scale,
            value_offset=value_offset,
            nodata=nodata,
            tile=tile,
            self_ensemble=self_ensemble,
            device=device,
            precision=precision,
            runtime=runtime,
            trust=trust,
            overwrite=overwrite,
            progress=progress,
            world=world,
        )
    if not world.is_main:
        return
    if written.kept:
        show(f"Wrote {len(written) - written.kept} file(s); {written.kept} were already done.")
    else:
        show(
            f"Wrote {written[0]}"
            if len(written) == 1
            else f"Wrote {len(written)} files in {output}"
        )


def threshold(
    model: Annotated[Path, Parameter(name="RUN")], /, *overrides: Overrides, trust: bool = False
) -> None:
    """Choose the threshold of a yes/no map on the validation set, and store it in the model file.

    Args:
        model: A run folder, or a model file in one.
        overrides: Changes to the run's config, such as system.device=cpu.
        trust: Let the config import and run code that is not SR-Forge's own.
    """
    from srforge import experiment

    with progress_bar("Validating") as progress:
        file, best, before, metric, scores = experiment.choose_threshold(
            model, overrides, trust=trust, progress=progress
        )
    show(
        f"Validation {metric} is {scores[best]:.4f} at a threshold of {best:g}, against "
        f"{scores[before]:.4f} at {before:g}.\n{file} now holds {best:g}, for predict and test."
    )
