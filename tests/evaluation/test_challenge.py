"""The PROBA-V challenge's terms: its normalised score, its bands apart, and its submission."""

import csv
import io
import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from srforge import experiment, metrics
from srforge.data import Entry
from srforge.errors import UserError
from srforge.evaluation import by_group, score
from srforge.files import read_image, write_image
from srforge.metrics import protocol
from srforge.metrics.groups import SampleGroups
from srforge.ops.resize import resize
from srforge.tracking import read_history
from srforge.training import ValidationEpochRunner
from tests.cli.conftest import srforge  # noqa: F401
from tests.training.toys import Scale

NORMS = {"RED/imgset0000": 50.0, "NIR/imgset0001": 40.0, "RED/imgset0002": 45.0}
TARGETS = {"target": "scenes/*/*/HR.png", "mask": "scenes/*/*/SM.png", "protocol": "probav"}
CONFIG = """\
scenes: &scenes
  _target: LazyDataset
  params: {root: scenes, depth: 1, mappings: {lrs: LR*.png, hr: HR.png, sm: SM.png}, masks: [sm]}
model:
  _target: HighResNet
  params: {scale: 3, features: 2, blocks: 1}
  io: {inputs: {lrs: lrs, alphas: alphas}, outputs: sr}
dataset: {groups: [RED, NIR], training: *scenes, validation: *scenes, test: *scenes}
loss: {_target: L1, io: {inputs: {x: sr, y: hr}}}
validation_metrics:
  _target: protocol
  params: {name: probav, norm: norm.csv}
  io: {inputs: {x: sr, y: hr, y_mask: sm}}
training: {epochs: 1, batch_size: 3}
"""


def stored(image):
    return image.round().to(torch.int32).to(torch.uint16)


def cpsnr(levels):
    """Of a checkered error of that many 16-bit levels."""
    return -20 * math.log10(levels / 65535)


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    """Three scenes, and results in `out` that are off by 10, 20 and 30 levels."""
    monkeypatch.chdir(tmp_path)
    checks = (torch.arange(24)[:, None] + torch.arange(24)) % 2 * 2 - 1
    for index, scene in enumerate(NORMS, 1):
        image = torch.randint(2000, 9000, (1, 24, 24)).float()
        write_image(f"scenes/{scene}/HR.png", stored(image))
        write_image(f"scenes/{scene}/SM.png", torch.full((1, 24, 24), 255, dtype=torch.uint8))
        for frame in range(2):
            write_image(f"scenes/{scene}/LR00{frame}.png", stored(resize(image, 1 / 3) + frame))
        write_image(f"out/{Path(scene).name}.png", stored(image + 10 * index * checks))
    Path("norm.csv").write_text("".join(f"{s[4:]} {norm}\n" for s, norm in NORMS.items()))


def test_the_score_is_the_mean_of_quotients_and_groups_follow_the_targets_folders(scenes, srforge):  # noqa: F811
    options = [f"--{option}={value}" for option, value in TARGETS.items()]
    groups = "RED", "NIR", "late=*[12]"
    status, out, _ = srforge(
        "score", "out", *options, "--norm=norm.csv", "--json", "--groups", *groups
    )
    assert status == 0
    found = {key: each["summary"]["score"] for key, each in json.loads(out)["results"].items()}
    a, b, c = 50 / cpsnr(10), 40 / cpsnr(20), 45 / cpsnr(30)
    expected = {"RED/out": (a + c) / 2, "NIR/out": b, "late/out": (b + c) / 2}
    assert found == pytest.approx({"scenes/*/*/HR.png/out": (a + b + c) / 3, **expected}, rel=1e-5)


def test_a_group_may_be_the_whole_set(scenes):
    scored = score("out/*2.png", **TARGETS, allow_missing=True)
    assert [each.names for each in by_group(scored, ["RED", "scenes"])] == [["imgset0002"]] * 2


def test_validation_test_and_the_submission_agree(scenes):
    Path("probav.yaml").write_text(CONFIG)
    run = experiment.train("probav.yaml").folder
    validated = read_history(run)[-1]["validation"]
    assert experiment.predict(run, "scenes", "submission.zip") == [Path("submission.zip")]
    with zipfile.ZipFile("submission.zip") as archive:
        assert sorted(archive.namelist()) == [f"imgset000{n}.png" for n in range(3)]
        image = np.array(Image.open(io.BytesIO(archive.read("imgset0000.png"))))
        assert (image.dtype, image.shape) == (np.uint16, (24, 24))
        archive.extractall("unpacked")
    scored = by_group(score("unpacked", **TARGETS, norm="norm.csv"), ["RED", "NIR"])
    tested = experiment.evaluate_run(run)
    assert [each.title for each in tested] == ["test", "test RED", "test NIR"]
    for prefix, of_files, of_run in zip(("", "RED/", "NIR/"), scored, tested, strict=True):
        summary = of_files.summaries["unpacked"]
        assert of_run.summaries["model"] == pytest.approx(summary, abs=1e-5)
        assert {name: validated[prefix + name] for name in summary} == pytest.approx(summary, 1e-3)
    assert validated["RED/score"] != pytest.approx(validated["NIR/score"], 1e-2)

    Path("scenes/NIR/imgset0001/LR000.png").write_bytes(b"")
    before = sorted(Path().iterdir()), Path("submission.zip").read_bytes()
    with pytest.raises(UserError, match=r"submission.zip was not written.*\n  imgset0001"):
        experiment.predict(run, "scenes", "submission.zip")
    assert (sorted(Path().iterdir()), Path("submission.zip").read_bytes()) == before


def test_an_archive_keeps_names_apart_and_spares_another_programs_file(folders):
    folders("ab")
    Path("theirs.zip").write_bytes(b"mine")
    with pytest.raises(UserError, match="--overwrite"):
        experiment.predict("bicubic", "lr", "theirs.zip", scale=2)
    Path("hr").rename("lr/more")
    experiment.predict("bicubic", "lr", "ours.zip", scale=2)
    assert sorted(zipfile.ZipFile("ours.zip").namelist()) == [
        f"{folder}{name}.png" for folder in ("", "more/") for name in "ab"
    ]


def test_a_group_has_the_figures_of_its_samples_alone_however_they_are_batched():
    from torchmetrics.regression import SpearmanCorrCoef

    class Ranks(SpearmanCorrCoef):  # Its pooled state has a row for each pixel.
        def update(self, x, y):
            super().update(x.flatten(), y.flatten())

    pooled = metrics.adapt(Ranks(), aggregate="micro", weight=0)
    criterion = metrics.LossCombiner([metrics.L1(), metrics.PSNR(aggregate="micro"), pooled])
    names = ["RED_a", "NIR_b", "RED_c", "RED_d", "INFRARED_e"]
    samples = [Entry(name, input=torch.rand(1, 4, 4), y=torch.rand(1, 4, 4)) for name in names]

    def validated(samples, size, groups=None):
        batches = [Entry.collate(samples[k : k + size]) for k in range(0, len(samples), size)]
        runner = ValidationEpochRunner("cpu", groups=groups)
        return runner.run_epoch(Scale(), batches, 0, criterion)

    alone = validated([samples[k] for k in (0, 2, 3)], 1).mean_raw()
    total = validated(samples, 1).as_summary_dict()["total"]
    for size in 1, 2, 5:
        scores = validated(samples, size, ["RED", "NIR"])
        torch.testing.assert_close({n: scores.mean_raw()[f"RED/{n}"] for n in alone}, alone)
        torch.testing.assert_close(scores.as_summary_dict()["total"], total)


def test_a_pooled_group_of_files_scores_as_its_files_alone(folders, caplog):
    folders(["day_a", "night_b", "day_c"])
    pooled = [metrics.PSNR(aggregate="micro")]
    _, day = by_group(score(["near", "far"], "hr", metrics=pooled), ["day", "dawn"])
    assert day.names == ["day_a", "day_c"] and "group dawn" in caplog.text
    assert day.summaries["near"]["PSNR"] == pytest.approx(10 * math.log10(255**2 / 5), abs=1e-4)


@pytest.mark.parametrize("groups", ["RED", [["RED"]], {"RED": None}, [""], 3])
def test_groups_are_words_or_patterns(groups):
    with pytest.raises(TypeError, match=r"\[RED, NIR\]"):
        SampleGroups(groups)


def test_an_empty_or_diverged_sample_does_not_flatter_the_score(scenes):
    criterion, y = protocol("probav", norm="norm.csv"), torch.rand(2, 1, 20, 20)
    batch = Entry(["RED_imgset0000", "imgset0001"], x=y + torch.randn_like(y) / 100, y=y)
    mask = torch.ones_like(y, dtype=torch.bool)
    mask[0] = False
    means = criterion(batch | {"y_mask": mask}).mean_raw()
    assert means["score"] == pytest.approx(40 / means["cPSNR"].item())
    assert criterion(batch | {"x": torch.randn_like(y) * 9}).mean_raw()["score"] == math.inf
    with pytest.raises(ValueError, match="no line for the sample 'ximgset0001'"):
        criterion(batch | {"name": ["imgset0000", "ximgset0001"]})
    with pytest.raises(ValueError, match="'name' must list"):
        criterion(x=y, y=y)


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ('\ufeffscene,norm\r\n"a b",48\r\n,\r\n', None),
        ("a b\t48\n\n", None),
        ("a b; 48.0", None),
        ("a b 48\nc\n", "line 2"),
        ("a b;48,5\n", "line 1"),
        ("a b 48\nc nan\n", "line 2"),
        ("a b 48\na b 49\n", "second value in line 2"),
        ("scene,band,norm\na b,RED,48\n", "line 1"),
    ],
)
def test_a_norm_is_read_as_people_save_it_or_refused(tmp_path, text, refusal):
    (path := tmp_path / "norm.csv").write_bytes(text.encode())
    if refusal:
        with pytest.raises(UserError, match=refusal):
            protocol("rgb", norm=path)
        return
    y = torch.zeros(1, 1, 12, 12)
    means = protocol("rgb", levels=0, norm=path)(Entry(["a b"], x=y + 0.01, y=y)).mean_raw()
    assert means["score"] == pytest.approx(48 / 40)


def test_esas_baseline_scores_one(sample_data, tmp_path):
    """The published norm of a scene is the cPSNR of the mean bicubic of its clearest frames."""
    root = sample_data / "probav_scenes"
    with (root / "val_reference.csv").open() as file:
        rows = list(csv.DictReader(file))[::7]
    for row in rows:
        scene = root / "val" / row["band"] / row["scene"]
        clear = {p: read_image(p).pixels.bool().sum() for p in scene.glob("QM*.png")}
        chosen = [p for p, count in clear.items() if count == max(clear.values())]
        frames = [read_image(p.with_name(f"LR{p.name[2:]}")).pixels.double() for p in chosen]
        enlarged = [resize(f, 3, edges="clamp").clamp(f.min(), f.max()) for f in frames]
        write_image(tmp_path / f"{row['scene']}.png", stored(torch.stack(enlarged).mean(0)))
    places = {"target": f"{root}/val/*/*/HR.png", "mask": f"{root}/val/*/*/SM.png"}
    scored = score(
        tmp_path, **places, protocol="probav", norm=root / "norm.csv", allow_missing=True
    )
    found = [values["score"] for values in scored.results[str(tmp_path)].images.values()]
    assert found == pytest.approx([1] * len(rows), abs=1e-5)
