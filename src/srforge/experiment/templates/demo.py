"""The demo: a first model, trained on photographs that are already installed."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import torch
from torch.nn.functional import avg_pool2d

from srforge.config import ConfigResolver, load
from srforge.data import Entry
from srforge.dataset import EvaluationBatches
from srforge.experiment.model_file.loading import load_model
from srforge.experiment.run.training import Run, train
from srforge.experiment.templates.init import quoted
from srforge.files import to_stored
from srforge.files.overwrite import refuse_overwriting, writing_result
from srforge.models import Bicubic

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
    protocol, model = parts.get("validation_metrics"), load_model(run.folder).model
    baseline = Bicubic(model.scale, levels=255)  # type: ignore[arg-type]
    batches = {b.name[0]: b for b in EvaluationBatches(parts.get("dataset", "validation"))}
    with torch.no_grad():
        for batch in batches.values():
            batch.bicubic, batch.sr = baseline(batch.lr), model(batch.lr)

    def scores(field: str) -> dict[str, tuple[float, float]]:
        found = {n: protocol(Entry(b, sr=b[field])).mean_raw() for n, b in batches.items()}
        return {name: (float(s["PSNR"]), float(s["SSIM"])) for name, s in found.items()}

    with writing_result(picture, overwrite) as temporary:
        _draw(list(batches.values()), temporary)
    return Demo(run, scores("bicubic"), scores("sr"), protocol.describe()["description"], picture)


def _draw(batches: list[Entry], path: Path) -> None:
    """For each photograph, the part that bicubic finds hardest, enlarged in every way."""
    from matplotlib.figure import Figure

    titles = {"lr": "Input", "bicubic": "Bicubic", "sr": "Trained", "hr": "Original"}
    figure = Figure(figsize=(3 * len(titles), 3 * len(batches) + 0.3), layout="constrained")
    rows = figure.subplots(len(batches), len(titles), squeeze=False)
    for row, batch in zip(rows, batches, strict=True):
        stride = _CROP // 8
        error = avg_pool2d((batch.bicubic - batch.hr).abs().mean(1), _CROP, stride)[0]
        top, left = (stride * cell for cell in divmod(int(error.argmax()), error.shape[1]))
        for axes, field in zip(row, titles, strict=True):
            ratio = batch.hr.shape[-1] // batch[field].shape[-1]
            window = [slice(start // ratio, (start + _CROP) // ratio) for start in (top, left)]
            pixels = to_stored(batch[field][0, :, window[0], window[1]], torch.uint8)
            axes.imshow(pixels.permute(1, 2, 0).numpy(), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(batch.name[0], fontsize=14)
    for axes, title in zip(rows[0], titles.values(), strict=True):
        axes.set_title(title, fontsize=14)
    figure.savefig(path, dpi=100)
