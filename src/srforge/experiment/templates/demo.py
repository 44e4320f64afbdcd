"""The demo: a first model, trained on photographs that are already installed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import avg_pool2d

from srforge.config import ConfigResolver, load
from srforge.dataset import Dataset
from srforge.evaluation import score_model
from srforge.evaluation.results import BASELINE, MODEL
from srforge.experiment.model_file.loading import load_model
from srforge.experiment.run.training import Run, train
from srforge.experiment.templates.init import quoted
from srforge.files import to_stored
from srforge.files.overwrite import refuse_overwriting, writing_result

_CROP = 96


@dataclass(frozen=True)
class Demo:
    """The PSNR and SSIM of each held-out photograph, enlarged both ways, and a picture of them."""

    run: Run
    bicubic: dict[str, tuple[float, float]]
    model: dict[str, tuple[float, float]]
    protocol: str
    picture: Path


def demo(
    out: str | Path = "runs/demo", overrides: Iterable[str] = (), *, overwrite: bool = False
) -> Demo:
    """Train `Compact` on scikit-image's photographs and compare it with bicubic on others."""
    picture = Path(out).expanduser() / "comparison.png"
    refuse_overwriting([picture], overwrite)
    # skimage.data's functions may download; the files beside them are part of its wheel.
    photographs = Path(str(resources.files("skimage")), "data")
    config = Path(str(resources.files("srforge.experiment")), "templates", "demo.yaml")
    overrides = [f"photographs={quoted(photographs)}", *overrides]
    run = train(config, overrides, out)

    parts = ConfigResolver(load(config, overrides))
    dataset, protocol = parts.get("dataset", "validation"), parts.get("validation_metrics")
    scored = score_model(load_model(run.folder).model, dataset, protocol)

    def scores(method: str) -> dict[str, Any]:
        images = scored.results[method].images
        return {name: (each["PSNR"], each["SSIM"]) for name, each in images.items()}

    with writing_result(picture, overwrite) as temporary:
        _draw(dataset, scored.view, temporary)
    return Demo(run, scores(BASELINE), scores(MODEL), scored.protocol["description"], picture)


def _draw(dataset: Dataset, view_of: Callable[[str], Any], path: Path) -> None:
    """For each photograph, the part that bicubic finds hardest, enlarged in every way."""
    from matplotlib.figure import Figure

    titles, stride = ["Input", "Bicubic", "Trained", "Original"], _CROP // 8
    figure = Figure(figsize=(3 * len(titles), 3 * len(dataset) + 0.3), layout="constrained")
    rows = figure.subplots(len(dataset), len(titles), squeeze=False)
    for row, sample in zip(rows, dataset, strict=True):
        view = view_of(sample.name)
        images = sample.lr, view.predictions[BASELINE], view.predictions[MODEL], view.target
        error = avg_pool2d((images[1] - view.target).abs(), _CROP, stride).mean(0)
        top, left = (stride * cell for cell in divmod(int(error.argmax()), error.shape[1]))
        for axes, image in zip(row, images, strict=True):
            ratio = view.target.shape[-1] // image.shape[-1]
            window = [slice(start // ratio, (start + _CROP) // ratio) for start in (top, left)]
            pixels = to_stored(image[:, *window], torch.uint8).expand(3, -1, -1)
            axes.imshow(pixels.permute(1, 2, 0).numpy(), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(sample.name, fontsize=14)
    for axes, title in zip(rows[0], titles, strict=True):
        axes.set_title(title, fontsize=14)
    figure.savefig(path, dpi=100)
