"""Each task on real data, as it is laid out, from a config alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score

from srforge.cli import main
from srforge.data import Entry
from srforge.experiment import Experiment, load_model, train
from srforge.files import read_image
from srforge.metrics import protocol
from srforge.models import Bicubic
from srforge.transform import frames

CONFIGS = Path(__file__).parent / "configs"


@pytest.fixture(autouse=True)
def _beside_the_data(sample_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(sample_data)


def briefly(name, steps, *overrides):
    settings = ["training.epochs=1", f"training.steps_per_epoch={steps}", *overrides]
    run = train(CONFIGS / f"{name}.yaml", settings)
    return run, Experiment(run.folder / "config.yaml")


def test_photographs_soon_beat_the_published_bicubic_score():
    run, _ = briefly("set5", 60, "training.batch_size=8")
    assert run.summary["best_losses"]["raw"]["PSNR"] > 33.66


def test_the_example_for_photographs_runs_within_its_budget():
    example = Path(__file__).parents[2] / "examples" / "photos-x4.yaml"
    data = ["train_data=data/t91", "validation_data=data/set5/hr"]
    whole = Experiment(example, data)
    settings = whole.training
    assert sum(weight.numel() for weight in whole.model.parameters()) <= 500_000
    patches = settings.epochs * settings.steps_per_epoch * settings.batch_size
    assert patches * settings.patch_size**2 <= 500_000_000
    run = train(example, [*data, "training={epochs: 1, steps_per_epoch: 12, batch_size: 8}"])
    assert run.summary["best_losses"]["raw"]["PSNR"] > 28.42  # Bicubic, as published.


def test_the_example_for_probav_registers_once_and_again_in_prediction(monkeypatch):
    calls, find = [], frames.find_shifts
    monkeypatch.setattr(frames, "find_shifts", lambda *args: calls.append(1) or find(*args))
    for scene in "RED/imgset0057", "NIR/imgset0654":
        shutil.copytree(f"data/probav_scenes/val/{scene}", f"scenes/{scene}")
    example = Path(__file__).parents[2] / "examples" / "probav.yaml"
    data = ["train_data=scenes", "validation_data=scenes", "norm=data/probav_scenes/norm.csv"]
    run = train(example, [*data, "training={epochs: 2, steps_per_epoch: 10, batch_size: 2}"])
    assert len(calls) < 12  # Of 40 patches.
    scores = run.summary["best_losses"]["raw"]
    assert scores["score"] < 0.99

    assert main(["predict", str(run.folder), "scenes/NIR/imgset0654", "out.png"]) == 0
    paths = "out.png", "scenes/NIR/imgset0654/HR.png", "scenes/NIR/imgset0654/SM.png"
    x, y, mask = (read_image(path).pixels[None] for path in paths)
    saved = protocol("probav")(x=x, y=y, y_mask=mask != 0)["cPSNR"].raw.item()
    assert saved == pytest.approx(scores["NIR/cPSNR"], abs=0.01)


def test_frames_with_masks_train_with_a_corrected_loss():
    run, experiment = briefly("probav", 2)
    assert set(run.summary["best_per_metric"]) == {"cPSNR", "cSSIM"}
    # The untrained network averages its enlarged frames, as ESA's baseline of 52.35 dB does.
    assert run.summary["best_losses"]["raw"]["cPSNR"] == pytest.approx(52.35, abs=1)
    assert experiment.get("dataset", "training")[0].lrs.shape == (1, 9, 128, 128)

    # The test scene has 16 frames where the training one has 17, and no target.
    assert main(["predict", str(run.folder), "data/probav/test/NIR", "out"]) == 0
    [written] = Path("out").glob("[!.]*")
    assert Image.open(written).size == (384, 384)


def test_bands_beat_bicubic_on_patches_that_were_held_out():
    run, experiment = briefly("sentinel2", 200, "model.params.features=16", "model.params.blocks=1")
    trained, held_out = (experiment.get("dataset", split) for split in ("training", "validation"))
    assert (len(trained), len(held_out), len({*trained.names, *held_out.names})) == (4, 2, 6)
    batch = Entry.collate(list(held_out))
    gains = []
    for band, target in batch.hr.items():
        errors = (Bicubic(2)(batch.lrs[band]) - target).square().flatten(1).mean(1)
        bicubic = -10 * errors.log10().mean().item()
        gains.append(run.summary["best_per_metric"]["PSNR"][band]["value"] - bicubic)
    assert len(gains) == 8
    assert min(gains[:6]) > 0  # The 60 m bands, which come last, need a longer run.
    assert np.mean(gains) > 0.5


def test_change_maps_train_with_class_weights_and_report_pooled_f1():
    small = "model.params.features=4", "training.batch_size=2", "training.lr=1e-5"
    run, experiment = briefly("levir_cd", 2, *small)  # Hardly trained, it finds change by chance.
    files = [p for p in Path("data/levir_cd/label").iterdir() if not p.name.startswith("test")]
    share = np.mean([np.array(Image.open(path)) > 0 for path in files])
    assert experiment.get("class_weights") == pytest.approx([0.5 / (1 - share), 0.5 / share])

    batch = Entry.collate(list(experiment.get("dataset", "validation")))
    with torch.no_grad():
        changed = load_model(run.folder).model(batch.before, batch.after).argmax(1)
    pooled = f1_score(batch.label.flatten(), changed.flatten())
    assert pooled > 0
    assert run.summary["best_losses"]["raw"]["F1Score"] == pytest.approx(pooled, abs=1e-3)
