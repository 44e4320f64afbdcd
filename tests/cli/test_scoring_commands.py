import csv
import io
import json
import os
from pathlib import Path

import pytest
import torch

from srforge.files import write_image
from tests.evaluation.conftest import folders, photograph  # noqa: F401


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_bicubic_on_set5_gives_matlabs_figures(srforge, sample_data, tmp_path, scale):
    set5, out = sample_data / "set5", str(tmp_path / "out")
    lr = set5 / f"lr_x{scale}"
    assert srforge("predict", "bicubic", lr, out, "--scale", scale)[0] == 0
    options = "--protocol", "sr-y", "--scale", scale, "--lr", lr, "--json"
    scored = json.loads(srforge("score", out, "--target", set5 / "hr", *options)[1])
    expected = {
        row["image"]: {"PSNR": float(row["B_psnr_matlab"]), "SSIM": float(row["B_ssim_matlab"])}
        for row in rows(set5 / "bicubic_reference.csv")
        if row["scale"] == str(scale)
    }
    assert scored["protocol"]["crop_border"] == scale
    assert scored["results"]["bicubic"] == scored["results"][out]
    images = scored["results"][out]["images"] | {"mean": scored["results"][out]["summary"]}
    assert images.keys() == expected.keys()
    for name, values in images.items():
        assert values["PSNR"] == pytest.approx(expected[name]["PSNR"], abs=1e-3)
        assert values["SSIM"] == pytest.approx(expected[name]["SSIM"], abs=1e-5)


def test_the_binary_protocol_gives_the_levir_cd_reference(srforge, sample_data, monkeypatch):
    monkeypatch.chdir(sample_data / "levir_cd")
    command = "score", "pred_bit", "--target", "label", "--protocol", "binary", "--json"
    status, out, errors = srforge(*command)
    assert (status, out) == (2, "")
    assert "train_386_0512_0768" in errors
    assert "--allow-missing" in errors

    _, out, errors = srforge(*command, "--allow-missing")
    assert "4 of 8" in errors
    result = json.loads(out)["results"]["pred_bit"]
    names = {
        "F1Score": "f1",
        "IoU": "iou",
        "Precision": "precision",
        "Recall": "recall",
        "MCC": "mcc",
    }
    reference = {r["tile"]: r for r in rows("reference.csv") if r["prediction"] == "pred_bit"}
    for tile, values in {"pooled": result["summary"], **result["images"]}.items():
        expected = {ours: float(reference[tile][theirs]) for ours, theirs in names.items()}
        assert values == pytest.approx(expected, abs=1e-6)


def test_names_stay_text_everywhere(srforge, folders):  # noqa: F811
    # No file name can hold a slash, so the whole tag is a path.
    folders(["<script>x", "=1+1", "red\x1b[31m"])
    tag = "<script>x</script>"
    Path(tag).parent.mkdir()
    Path("near").rename(tag)
    Path("far").rename("=1+1|a_b")
    command = "score", tag, "=1+1|a_b", "--target", "hr"
    status, out, _ = srforge(*command, "--csv", "all.csv", "--report", "report.html")
    assert status == 0
    assert tag in out
    table = rows("all.csv")
    assert {row["method"] for row in table} == {tag, "'=1+1|a_b"}
    assert {row["image"] for row in table} == {"<script>x", "'=1+1", r"red\x1b[31m"}
    page = Path("report.html").read_text()
    assert page.count("<script>") == 1
    assert "&lt;script&gt;x&lt;/script&gt;" in page
    markdown = srforge(*command, "--format", "markdown")[1]
    assert "| &lt;script&gt;x&lt;/script&gt; | **" in markdown
    assert r"| =1+1\|a\_b |" in markdown
    latex = srforge(*command, "--format", "latex")[1]
    assert r"\textless{}script\textgreater{}x\textless{}/script\textgreater{} & \textbf{" in latex
    assert r"=1+1\textbar{}a\_b &" in latex


def test_metrics_come_by_name_as_nodes_or_from_a_file(srforge, folders):  # noqa: F811
    folders("a")
    Path("more.yaml").write_text("metrics:\n  - {_target: PSNR, params: {data_range: 10}}\n")
    node = "{_target: L1, params: {name: mine}}"
    command = "score", "far", "--target", "hr", "--json", "--metrics"
    summary = json.loads(srforge(*command, "L1,MSE", node, "more.yaml")[1])["results"]["far"][
        "summary"
    ]
    expected = {"L1": 2 / 255, "MSE": (2 / 255) ** 2, "mine": 2 / 255, "PSNR": 62.1102}
    assert summary == pytest.approx(expected, rel=1e-4)
    status, _, errors = srforge(*command, "PSRN")
    assert status == 2
    assert "Did you mean 'PSNR'" in errors


@pytest.mark.parametrize("protocol", ["rgb", "sr-y", "sr-y-float"])
def test_validation_test_and_saved_files_agree_with_a_grey_target(srforge, project, protocol):
    config = project(
        f"validation_metrics: {{_target: protocol, params: {{name: {protocol}, scale: 2}}, "
        "io: {inputs: {x: sr, y: hr}}}\n",
        # Without patches, validation batches hold several images.
        replace={", patch_size: 16": ", lr: 0.02"},
    )
    write_image("data/hr/b.png", photograph(1))
    write_image("data/lr/b.png", photograph(1, 12))
    status, out, _ = srforge("train", config, "--out", "run")
    assert status == 0
    assert f"Report: {Path('run/report.html')}" in out
    validation = json.loads(Path("run/summary.json").read_text())["best_losses"]["raw"]

    assert srforge("predict", "run", "data/lr", "out")[0] == 0
    options = "--protocol", protocol, "--scale", 2, "--lr", "data/lr", "--json"
    saved = json.loads(srforge("score", "out", "--target", "data/hr", *options)[1])["results"]
    assert saved["out"]["summary"] == pytest.approx(validation, abs=1e-4)

    override = "dataset.test=${ref:dataset.validation}"
    tested = json.loads(srforge("test", "run", override, "--json")[1])["results"]
    for ours, theirs in ("model", "out"), ("bicubic", "bicubic"):
        for name in "abc":
            assert tested[ours]["images"][name] == pytest.approx(
                saved[theirs]["images"][name], abs=1e-4
            )


def test_test_takes_named_sets_and_the_best_epoch(srforge, project):
    sets = "".join(
        f"    {name}:\n      _target: ImageFolders\n"
        f"      params: {{folders: {{hr: data/{folder}}}, scale: 2}}\n"
        for name, folder in (("One", "hr"), ("Two", "train"))
    )
    srforge("train", project(replace={"loss:\n": f"  test:\n{sets}loss:\n"}), "--out", "run")
    Path("run/model_last.safetensors").unlink()
    before = {path: path.read_bytes() for path in Path("run").iterdir() if path.is_file()}
    status, out, _ = srforge("test", "run", "--csv", "all.csv", "--report", "test.html")
    assert status == 0
    assert "One (3 images), Two (3 images)" in out and out.count("Method") == 1
    assert "Each image of One" in srforge("test", "run", "--details")[1]
    assert [row["method"] for row in rows("all.csv")[::3]] == [
        f"{name}/{method}" for name in ("One", "Two") for method in ("model", "bicubic")
    ]
    assert "<h2>Two</h2>" in Path("test.html").read_text()
    assert before == {path: path.read_bytes() for path in Path("run").iterdir() if path.is_file()}
    assert "has no dataset.test" in srforge("test", "run", "dataset.test=null")[2]
    Path("run/summary.json").write_text("{")
    assert "does not name the best epoch" in srforge("test", "run")[2]
    assert "is not a run" in srforge("test", "data")[2]


def test_a_score_that_cannot_be_saved_is_still_printed(srforge, tmp_path):
    image = tmp_path / "a.png"
    write_image(image, torch.zeros(1, 12, 12, dtype=torch.uint8))
    status, out, errors = srforge("score", image, "--target", image, "--csv", image / "x.csv")
    assert status == 2
    assert "1.0000" in out
    assert "Cannot write" in errors


@pytest.mark.parametrize(
    "options",
    [("--csv", "hr/a.png"), ("--report", "near/a.png"), ("--csv", "."), ("--csv=x", "--report=x")],
)
def test_scores_replace_no_other_file(srforge, folders, options):  # noqa: F811
    folders("a")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert srforge("score", "near", "--target", "hr", *options)[:2] == (2, "")
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for _ in range(2):
        assert srforge("score", "near", "--target", "hr", "--csv", "again.csv")[0] == 0


@pytest.mark.parametrize("option", ["--csv", "--report"])
def test_another_program_s_file_needs_overwrite(srforge, folders, option):  # noqa: F811
    folders("a")
    Path("norm.csv").write_text("theirs")
    for command in ("test", "no_run"), ("score", "near", "--target", "hr"):
        status, out, errors = srforge(*command, option, "norm.csv")
        assert (status, out, Path("norm.csv").read_text()) == (2, "", "theirs")
        assert "--overwrite" in errors
    assert srforge(*command, option, "norm.csv", "--overwrite")[0] == 0
    assert "near" in Path("norm.csv").read_text(encoding="utf-8")


def test_test_builds_no_foreign_code_without_trust(srforge, project):
    config = project("optimizer: {_target: torch.optim.Adam}\n")
    srforge("train", config, "dataset.test=${ref:dataset.validation}", "--out", "run")
    # Modules in the run's folder are not looked at, even under a library's name.
    for module in "torch", "their_loss":
        Path(f"run/{module}.py").write_text(
            "from srforge.metrics import L1\nopen('imported', 'w').close()\n"
        )
    assert srforge("test", "run")[0] == 0
    Path("run/torch.py").unlink()

    saved = Path("run/config.yaml").read_text()
    for old, new in [
        ("_target: L1", "_target: srforge.metrics.regression.torch.load"),
        ("seed: 0", "seed: {_target: their_loss.L1}"),
        ("seed: 0", "seed: '${ref:model}.share_memory()'"),
        ("_target: L1", "_target: their_loss.L1"),
    ]:
        assert old in saved
        Path("run/config.yaml").write_text(saved.replace(old, new))
        status, _, errors = srforge("test", "run")
        assert (status, Path("imported").exists()) == (2, False)
        assert "srforge test run --trust" in errors
    assert srforge("test", "run", "--trust")[0] == 0
    assert Path("imported").exists()


@pytest.mark.parametrize("listed", ["null", "${dataset.validation.params.transforms}"])
def test_a_test_set_that_is_prepared_otherwise_is_refused(srforge, project, listed):
    step = "{_target: Multiply, params: {value: 0.9}, io: {inputs: {image: lr}}}"
    prepared = f"lr: data/lr}}, max_value: 250, transforms: [{step}]}}"
    changes = {
        "lr: data/lr}}": prepared,
        "train}, scale: 2}": prepared.replace("lr: data/lr}", "train}, scale: 2"),
    }
    config = project(f"prediction_transforms: {listed}\n", changes)
    status, _, errors = srforge("train", config, "--out", "run")
    assert status == 0, errors
    assert srforge("test", "run", "dataset.test=${ref:dataset.validation}")[::2] == (0, "")
    plain = "dataset.test={_target: ImageFolders, params: {folders: {hr: data/hr}, scale: 2}}"
    assert (
        "lacks max_value: 250 and lacks the transform Multiply" in srforge("test", "run", plain)[2]
    )
    other = f"dataset.test.params.transforms={step.replace('0.9', '0.8')}"
    assert "Multiply with {'value': 0.9}" in srforge("test", "run", plain, other)[2]


@pytest.mark.parametrize("command", ["score a --target b", "predict bicubic a b"])
def test_a_fraction_is_not_rounded_to_a_whole_number(srforge, command):
    status, _, errors = srforge(*command.split(), "--scale", "2.5")
    assert status == 2
    assert "'2.5' is not a whole number" in errors


def test_a_table_that_is_redirected_on_windows_is_utf_8(srforge, project, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert srforge("score", "data/train", "--target", "data/hr")[0] == 0
    assert "↑" in output.buffer.getvalue().decode()


def test_a_reader_that_stops_early_costs_no_file(srforge, project, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr("sys.stdout", pipe)
        assert srforge("score", "data/train", "--target", "data/hr", "--csv", "a.csv")[0] == 0
    assert Path("a.csv").exists()


def test_no_input_is_replaced_by_the_scores(srforge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    for name, command in {
        "m.yaml": ["score", "x", "--target", "y", "--metrics", "m.yaml"],
        "run/model_best.safetensors": ["test", "run"],
    }.items():
        (tmp_path / name).write_text("mine")
        status, _, errors = srforge(*command, "--csv", name, "--overwrite")
        assert status == 2 and "is an input" in errors
