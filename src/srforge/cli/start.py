"""`srforge demo` and `srforge init`."""

import shlex
from pathlib import Path
from statistics import fmean

from srforge.cli.output import show, table


def demo(*, out: Path = Path("runs/demo"), overwrite: bool = False) -> None:
    """Train a small model on real photographs, in about a minute, and compare it with bicubic.

    Args:
        out: The run folder.
        overwrite: Replace a comparison.png there that SR-Forge did not write.
    """
    from srforge import experiment

    result = experiment.demo(out, overwrite=overwrite)
    rows = {name: [*result.bicubic[name], *result.model[name]] for name in result.model}
    rows["mean"] = [fmean(column) for column in zip(*rows.values(), strict=True)]
    cells = [["", "Bicubic PSNR", "SSIM", "Trained PSNR", "SSIM", "Gain"]]
    for name, (base, base_ssim, ours, our_ssim) in rows.items():
        figures = f"{base:.2f}", f"{base_ssim:.4f}", f"{ours:.2f}", f"{our_ssim:.4f}"
        cells.append([name, *figures, f"{ours - base:+.2f} dB"])
    show(f"\nEnlarging by 2, on photographs that the model never trained on:\n\n{table(cells)}")
    show(f"\n{result.protocol}\nPicture: {result.picture}\nRun folder: {result.run.folder}")
    if result.run.report:
        show(f"Report: {result.run.report}")


def init(template: str = "sisr", directory: Path = Path(), /, *, overwrite: bool = False) -> None:
    """Write a short config that trains as it is, on synthetic sample data.

    Args:
        template: sisr, multiframe, multispectral, change, segmentation, uncertainty, gan or
            realworld.
        directory: Where to write the config and the data.
        overwrite: Replace files of the same names.
    """
    from srforge import experiment

    config = experiment.init(template, directory, overwrite=overwrite)
    show(f"Wrote {config} and synthetic data for it. To train:")
    show(f"  srforge train {shlex.quote(str(config))}")
