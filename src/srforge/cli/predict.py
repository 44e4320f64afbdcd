"""`srforge predict`."""

from pathlib import Path

from srforge.cli.arguments import Numbers, Whole
from srforge.cli.output import show
from srforge.progress import progress_bar


def predict(
    model: str,
    input: Path,
    output: Path,
    /,
    *,
    scale: Whole = None,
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
