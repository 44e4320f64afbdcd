"""The work that `benchmarks.interfaces` times: its inputs, and each way of asking for it."""

import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from benchmarks.training import BATCH, ENLARGED, SCORED, write_photographs
from srforge import evaluation, experiment, inference, metrics, models, training
from srforge.config import ConfigResolver, load
from srforge.dataset import EvaluationBatches, ImageFolders, TrainingBatches, stats
from srforge.files.weights import load_weights

SCALE, PATCH = 2, 48
PROTOCOL = "sr-y-float"
METHODS = {
    "lanczos": Image.Resampling.LANCZOS,
    "bilinear": Image.Resampling.BILINEAR,
    "nearest": Image.Resampling.NEAREST,
}
OUT = Path("out")
_DISTINCT = 5


@dataclass(frozen=True)
class Size:
    """A number of photographs, and their sides at high resolution."""

    files: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.files}×{self.height}×{self.width}"


@dataclass(frozen=True)
class Case:
    """One job. Each interface gives text and may write in `OUT`; `result` makes numbers of both."""

    result: Callable[[str], Sequence[float]]
    python: Callable[[], object] | None = None
    config: Callable[[], object] | None = None
    command: Sequence[object] | None = None


def images(size: Size, kind: str = "hr") -> Path:
    """A folder of originals (`hr`), of their reductions (`lr`), or of one of `METHODS`."""
    folder = Path(str(size), kind)
    if folder.exists():
        return folder
    if kind == "hr":
        write_photographs(folder, min(size.files, _DISTINCT), size.height, size.width)
    else:
        source = images(size, "hr" if kind == "lr" else "lr")
        ratio = SCALE if kind == "lr" else 1
        sides = size.width // ratio, size.height // ratio
        folder.mkdir()
        for name in (f"{index}.png" for index in range(min(size.files, _DISTINCT))):
            resized = Image.open(source / name).resize(sides, METHODS.get(kind))
            resized.save(folder / name, compress_level=1)
    for index in range(_DISTINCT, size.files):
        os.link(folder / f"{index % _DISTINCT}.png", folder / f"{index}.png")
    return folder


def _dataset(size: Size) -> ImageFolders:
    return ImageFolders({"hr": images(size)}, scale=SCALE)


def _dataset_node(size: Size) -> dict:
    folders = {"hr": str(images(size).resolve())}
    return {"_target": "ImageFolders", "params": {"folders": folders, "scale": SCALE}}


def _saved(name: str, tree: dict) -> Path:
    path = Path(f"{name}.yaml")
    path.write_text(yaml.safe_dump(tree))
    return path


def _plan(size: Size) -> tuple[Size, int]:
    """The validation set and the number of steps, which both grow with the training set."""
    # Swapped sides give it a folder of its own.
    return Size(max(1, size.files // 25), size.width, size.height), max(1, size.files // 5)


def _config(size: Size) -> Path:
    validation, steps = _plan(size)
    protocol = {"name": PROTOCOL, "scale": SCALE}
    tree = {
        "model": {"_target": "Compact", "params": {"scale": SCALE}, "io": ENLARGED},
        "dataset": {"training": _dataset_node(size), "validation": _dataset_node(validation)},
        "loss": {"_target": "L1", "io": SCORED},
        "validation_metrics": {"_target": "protocol", "params": protocol, "io": SCORED},
        "training": {
            "epochs": 1,
            "steps_per_epoch": steps,
            "batch_size": BATCH,
            "patch_size": PATCH,
        },
        "system": {"seed": 0},
    }
    return _saved(f"train-{size}", tree)


def _run() -> Path:
    """A finished run. Only the first call trains."""
    return experiment.train(_config(Size(10, 94, 118)), out="run").folder


def _model(run: Path | None = None) -> models.Model:
    model = models.Compact(SCALE).set_io(ENLARGED)
    if run is not None:
        load_weights(model, run)
    return model


def _protocol() -> metrics.Criterion:
    return metrics.protocol(PROTOCOL, scale=SCALE).set_io(SCORED)


def _summaries(text: str) -> list[float]:
    results = json.loads(text)["results"].values()
    return [value for result in results for value in result["summary"].values()]


def _checksums(_: str) -> list[int]:
    return [zlib.crc32(path.read_bytes()) for path in sorted(OUT.rglob("*.png"))]


def check(size: Size) -> Case:
    config = _config(size)

    def checked() -> str:
        return " ".join(f"({count})" for count in experiment.check(config).samples.values())

    def samples(text: str) -> list[int]:
        return [int(count) for count in re.findall(r"\((\d+)\)", text)]

    return Case(samples, config=checked, command=["check", config])


def train(size: Size) -> Case:
    config, (validation, steps) = _config(size), _plan(size)

    def by_hand() -> None:
        training.seed_everything(0)
        model = _model()
        optimizer = training.default_optimizer(model.trainable_params(), model.learning_rate)
        training.PyTorchTrainer(
            model,
            training.TrainingEpochRunner(optimizer),
            training.ValidationEpochRunner(),
            training_criterion=metrics.L1().set_io(SCORED),
            validation_criterion=_protocol(),
            lr_scheduler=training.WarmupCosine(optimizer),
            hooks=[training.PyTorchModelSaver(OUT)],
        ).train(
            1,
            TrainingBatches(_dataset(size), BATCH, steps_per_epoch=steps, patch_size=PATCH),
            EvaluationBatches(_dataset(validation)),
        )

    def best(_: str) -> list[float]:
        return list(json.loads((OUT / "summary.json").read_bytes())["best_losses"]["raw"].values())

    command = ["train", config, "--out", OUT]
    return Case(best, by_hand, lambda: experiment.train(config, out=OUT), command)


def test(size: Size) -> Case:
    run, override = _run(), f"dataset.test={json.dumps(_dataset_node(size), ensure_ascii=False)}"
    return Case(
        _summaries,
        lambda: evaluation.as_json(
            evaluation.score_model(_model(run), _dataset(size), _protocol())
        ),
        lambda: evaluation.as_json(experiment.evaluate_run(run, [override])),
        ["test", run, override, "--json"],
    )


def predict(size: Size) -> Case:
    run, source = _run(), images(size, "lr")
    return Case(
        _checksums,
        lambda: inference.predict(inference.Predictor(_model(run)), source, OUT),
        lambda: experiment.predict(run, source, OUT),
        ["predict", run, source, OUT],
    )


def score(size: Size, methods: int = 1, report: bool = False) -> Case:
    folders, target = [images(size, name) for name in list(METHODS)[:methods]], images(size)
    params = {"luma": "bt601", "crop_border": SCALE}
    nodes = [{"_target": name, "params": params} for name in ("PSNR", "SSIM")]
    config, page = _saved("metrics", {"metrics": nodes}), OUT / "report.html"

    def scored(**how: object) -> str:
        result = evaluation.score(folders, target, **how)
        if report:
            evaluation.write_report(result, page)
        return evaluation.as_json(result)

    def configured() -> str:
        return scored(metrics=experiment.build_metrics([str(config)]))

    command = ["score", *folders, "--target", target, "--protocol", PROTOCOL, "--scale", SCALE]
    return Case(
        _summaries,
        lambda: scored(protocol=PROTOCOL, scale=SCALE),
        None if report or methods > 1 else configured,
        [*command, "--json", *(["--report", page] if report else [])],
    )


def statistics(size: Size) -> Case:
    """The moments and the range of every channel."""
    params = {"dataset": "${ref:photographs}", "field": "hr"}
    nodes = {
        "photographs": {
            "_target": "ImageFolders",
            "params": {"folders": {"hr": str(images(size))}},
        },
        "moments": {"_target": "channel_mean_std", "params": params},
        "extent": {"_target": "value_range", "params": params},
    }
    config = _saved(f"statistics-{size}", nodes)

    def text(moments: stats.ChannelStats, extent: stats.ValueRange) -> str:
        return json.dumps([*moments.mean, *moments.std, *extent.bounds()])

    def by_hand() -> str:
        dataset = ImageFolders({"hr": images(size)})
        return text(stats.channel_mean_std(dataset, "hr"), stats.value_range(dataset, "hr"))

    def configured() -> str:
        parts = ConfigResolver(load(config))
        return text(parts.get("moments"), parts.get("extent"))

    return Case(json.loads, by_hand, configured)


def export() -> Case:
    run, path = _run(), OUT / "model.onnx"

    def enlarged(_: str) -> np.ndarray:
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        image = np.random.default_rng(0).random((1, 3, 13, 17), np.float32)
        return session.run(None, {session.get_inputs()[0].name: image})[0].ravel()

    return Case(
        enlarged,
        lambda: inference.export_onnx(_model(run), path),
        lambda: experiment.export(run, path),
        ["export", run, path],
    )


def init() -> Case:
    return Case(_checksums, lambda: experiment.init("sisr", OUT), command=["init", "sisr", OUT])


def demo() -> Case:
    return Case(_checksums, command=["demo", "--out", OUT])
