"""`srforge export` and `srforge average`."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from srforge.cli.arguments import Count, Whole
from srforge.cli.output import show
from srforge.errors import BadValueError


def export(
    model: str,
    output: Path,
    /,
    *,
    scale: Whole = None,
    frames: Count = 8,
    size: str | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> None:
    """Save a model as ONNX, or as weights for spandrel, chaiNNer and ComfyUI, and check the file.

    Args:
        model: A run folder, a model file, a checkpoint that spandrel knows, or the word bicubic.
        output: The .onnx, .safetensors or .pth file to write.
        scale: The factor of enlargement, for bicubic.
        frames: The number of frames, for a model that takes a stack.
        size: HEIGHTxWIDTH of the one image that an ONNX file takes. By default, any batch and size.
        trust: Let the model file import and run code that is not SR-Forge's own.
        overwrite: Replace even files that SR-Forge did not write, or that have changed since.
    """
    from srforge import experiment

    fixed = None if size is None else _height_and_width(size)
    difference = experiment.export(
        model, output, scale=scale, frames=frames, size=fixed, trust=trust, overwrite=overwrite
    )
    reader = "onnxruntime" if output.suffix.lower() == ".onnx" else "spandrel"
    show(f"Wrote {output}. In {reader} it differs from PyTorch by at most {difference:.2g}.")


def average(
    *models: Annotated[Path, Parameter(name="MODEL")],
    out: Path | None = None,
    last: Whole = None,
    overwrite: bool = False,
) -> None:
    """Average the weights of a run's snapshots, or of any model files, into one model file.

    Args:
        models: A run folder, or model files.
        out: The file to write; model_average.safetensors beside the first unless given.
        last: Take only this many of the run's snapshots, the latest.
        overwrite: Replace even a file that this command did not write.
    """
    from srforge import experiment

    path, parts = experiment.average(models, out, last=last, overwrite=overwrite)
    show(f"Wrote {path}, the mean of {len(parts)} files, {parts[0].name} to {parts[-1].name}.")


def _height_and_width(size: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX×]([0-9]{1,9}))?", size)):
        raise BadValueError(f"--size is a height and a width, such as 256x320, not {size!r}.")
    return int(match[1]), int(match[2] or match[1])
