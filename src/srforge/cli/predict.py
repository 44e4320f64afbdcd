"""`srforge predict` and `srforge export`."""

from pathlib import Path

from srforge.cli.arguments import Count, Whole
from srforge.cli.output import show
from srforge.cli.progress import progress_bar


def predict(
    model: str,
    input: Path,
    output: Path,
    /,
    *,
    scale: Whole = None,
    tile: Whole = None,
    self_ensemble: bool = False,
    device: str = "auto",
    trust: bool = False,
    overwrite: bool = False,
) -> None:
    """Run a model on images of any size, and save the results.

    Args:
        model: A run folder, a model file, a checkpoint that spandrel knows, or the word bicubic.
        input: An image or a folder; for pairs, frames or bands, a folder laid out as in training.
        output: A folder, or a file for a single result.
        scale: The factor of enlargement, for bicubic.
        tile: The side of a tile in input pixels; 0 runs whole images. Chosen unless given.
        self_ensemble: Average the results of all eight flips and turns.
        device: cpu, cuda, cuda:1, ... By default a CUDA GPU if there is one, else the CPU.
        trust: Let the model file import and run code that is not SR-Forge's own.
        overwrite: Replace even files that SR-Forge did not write, or that have changed since.
    """
    from srforge import experiment

    with progress_bar("Predicting") as progress:
        written = experiment.predict(
            model,
            input,
            output,
            scale=scale,
            tile=tile,
            self_ensemble=self_ensemble,
            device=device,
            trust=trust,
            overwrite=overwrite,
            progress=progress,
        )
    show(f"Wrote {written[0]}" if len(written) == 1 else f"Wrote {len(written)} files in {output}")


def export(
    model: str,
    output: Path,
    /,
    *,
    scale: Whole = None,
    frames: Count = 8,
    trust: bool = False,
    overwrite: bool = False,
) -> None:
    """Save a model as ONNX, with free batch and image sizes, and check it in onnxruntime.

    Args:
        model: A run folder, a model file, a checkpoint that spandrel knows, or the word bicubic.
        output: The .onnx file to write.
        scale: The factor of enlargement, for bicubic.
        frames: The number of frames, for a model that takes a stack.
        trust: Let the model file import and run code that is not SR-Forge's own.
        overwrite: Replace even files that SR-Forge did not write, or that have changed since.
    """
    from srforge import experiment

    difference = experiment.export(
        model, output, scale=scale, frames=frames, trust=trust, overwrite=overwrite
    )
    show(f"Wrote {output}. In onnxruntime it differs from PyTorch by at most {difference:.2g}.")
