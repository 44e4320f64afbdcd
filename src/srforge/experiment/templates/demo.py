"""The demo: a first model, trained on photographs that are already installed."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from srforge.config import ConfigResolver, load
from srforge.evaluation import score_model
from srforge.evaluation.report.figure import draw_figure
from srforge.evaluation.results import BASELINE, MODEL
from srforge.experiment.model_file.loading import load_model
from srforge.experiment.run.training import Run, train
from srforge.experiment.templates.init import quoted
from srforge.files.overwrite import refuse_overwriting, writing_result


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
        draw_figure([scored], temporary, scored.names)
    return Demo(run, scores(BASELINE), scores(MODEL), scored.protocol["description"], picture)
