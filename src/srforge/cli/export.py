"""`srforge export`."""

from pathlib import Path

from srforge.cli.arguments import Count, Whole
from srforge.cli.output import show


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
