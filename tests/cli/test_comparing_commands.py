import csv
import json
import shutil
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from scipy import stats

from srforge import experiment
from srforge.cli import main
from srforge.data import Entry
from srforge.dataset.sources import file_dataset
from srforge.evaluation.scoring.networks import score_methods
from srforge.evaluation.scoring.trial import Trial
from srforge.experiment.comparison.methods import rows_of
from srforge.files import read_image, write_image
from srforge.metrics import L1
from srforge.models import as_model
from tests.evaluation.conftest import photograph

sweeping = import_module("srforge.experiment.comparison.sweep")

TESTED = "dataset.test=${ref:dataset.validation}"
SHORT = "training.epochs=1", "training.lr=0.02"
STEP = "{_target: Standardize, params: {mean: 0.5, std: 0.2}, io: {inputs: [{image: lr}, {image: hr}]}}"  # noqa: E501
STANDARDISED = [
    f"dataset.{split}.params.transforms=[{STEP}]" for split in ("training", "validation")
]


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("srforge.experiment.run.training.report_run", lambda *_: None)


def trained(out, *overrides):
    experiment.train("train.yaml", [*SHORT, *overrides], out)
    return out


def results(srforge, *command):
    status, out, errors = srforge(*command, "--json")
    assert status == 0, errors
    return json.loads(out)["results"]


def assert_alike(ours, theirs):
    assert ours["images"].keys() == theirs["images"].keys()
    for name, values in ours["images"].items():
        assert values == pytest.approx(theirs["images"][name], abs=1e-4)


@pytest.mark.parametrize("deep", [False, True])
def test_each_method_scores_as_its_saved_predictions_do(srforge, project, deep):
    project()
    write_image("data/hr/b.png", photograph(1))
    write_image("data/lr/b.png", photograph(1, 12))
    for path in Path("data").glob("*/*.png") if deep else ():
        write_image(path, (read_image(path).pixels.int() * 39).to(torch.uint16))
    white = [f"dataset.{split}.params.max_value=10000" for split in ("training", "validation")]
    trained("plain", *white * deep)
    shutil.copy(Path(trained("other", *STANDARDISED), "model_last.safetensors"), "sent.safetensors")
    options = "--protocol", "sr-y", "--scale", 2, "--metrics", "L1"
    methods = "plain", "sent.safetensors", "bicubic"
    tested = results(srforge, "test", *methods, "--on", "S=data/hr,data/lr", *options)
    assert list(tested) == ["S/plain", "S/sent", "S/bicubic"]
    for method, ours in zip(methods, tested.values(), strict=True):
        experiment.predict(method, "data/lr", out := f"{method}-out", scale=2)
        assert_alike(ours, results(srforge, "score", out, "--target", "data/hr", *options)[out])


def test_set5_gives_the_published_figures(srforge, sample_data):
    hr, lr = sample_data / "set5/hr", sample_data / "set5/lr_x3"
    sets = "--on", f"given={hr},{lr}", "--on", f"made={hr}"
    tested = results(srforge, "test", "bicubic", *sets, "--protocol", "sr-y", "--scale", 3)
    assert list(tested) == ["given/bicubic", "made/bicubic"]
    for each in tested.values():
        assert each["summary"] == pytest.approx({"PSNR": 30.3864, "SSIM": 0.8678}, abs=1e-4)


def test_seeds_are_one_row_and_each_file_is_read_once(srforge, project, monkeypatch):
    project("seed: 0\nsystem: {seed: '${seed}'}\n")
    runs = [trained(f"runs/l1_s{n}", f"seed={n}", TESTED) for n in range(2)]
    runs.append(trained("runs/=longer", "seed=2", "model.params.features=5", TESTED))
    shutil.copy(f"{runs[2]}/model_best.safetensors", "sent.safetensors")
    alone = [results(srforge, "test", run)["model"] for run in runs]
    read, reads = file_dataset.read_field, []
    monkeypatch.setattr(file_dataset, "read_field", lambda *a: reads.append(a) or read(*a))
    tested = results(srforge, "test", *runs, "sent.safetensors", "--csv", "all.csv")
    assert len(reads) == 6
    assert list(tested) == ["test/l1", "test/=longer", "test/sent", "test/bicubic"]
    assert list(tested["test/l1"]["runs"].values()) == alone[:2]
    assert tested["test/=longer"] == alone[2]
    assert_alike(tested["test/sent"], alone[2])
    means = [each["summary"]["L1"] for each in alone[:2]]
    assert tested["test/l1"]["deviation"]["L1"] == pytest.approx(stats.tstd(means))
    with Path("all.csv").open() as file:
        assert [row["method"] for row in csv.DictReader(file)][:7:3] == [
            f"test/{name}" for name in ("l1_s0", "l1_s1", "=longer")
        ]

    reads.clear()
    status, out, _ = srforge("test", *runs, "--on", "A=data/hr", "--on", "B=data/train")
    assert (status, len(reads), out.count("Method")) == (0, 6, 1)
    assert "over 2 seeds" in " ".join(out.split()) and "over images and the seeds of l1:" in out

    shutil.copytree(runs[0], "copy")
    last = [f"{run}/model_last.safetensors" for run in runs[:2]]
    assert rows(*runs[:2], "copy", *last) == {"l1": 2, "copy": 1, "l1:last": 2}


def rows(*runs):
    return {row: len(seeds) for row, seeds in rows_of(runs)[0].items()}


def test_only_runs_of_one_experiment_are_seeds(project, monkeypatch, caplog):
    project()
    shutil.copytree("data", "moved")
    runs = []
    for name, seed, rate, *more in [
        ("slow/seed0", 0, "0.01"),
        ("slow/seed1", 1, "0.01", "dataset.training.params.folders.hr=moved/train", TESTED),
        ("fast/seed2", 2, "0.02"),
    ]:
        monkeypatch.setenv("RATE", rate)
        from_outside = "training.lr=${oc.decode:${oc.env:RATE}}"
        runs.append(trained(name, from_outside, f"system.seed={seed}", *more))
    assert rows(*runs) == {"slow": 2, "fast/seed2": 1}

    done, begun = trained("s0", "training.epochs=2"), trained("s1", "system.seed=1")
    config = Path(begun, "config.yaml")
    config.write_text(config.read_text().replace("{epochs: 1,", "{epochs: 2,"))
    assert rows(done, begun) == {"s0": 1, "s1": 1} and "1 of its 2 epochs" in caplog.text
    trained(begun, "system.seed=1", "training.epochs=2")
    assert list(rows(done, begun).values()) == [2]


def test_methods_of_one_table_have_one_scale_and_one_mask():
    class Enlarge(torch.nn.Module):
        def forward(self, lr):
            return torch.nn.functional.interpolate(lr, (8, 8))

    def scored(*samples):
        model = as_model(Enlarge()).set_io({"outputs": "sr"})
        trials = {}
        for name, (side, valid) in zip("ab", samples, strict=True):
            sample = Entry("one", lr=torch.ones(1, side, side), hr=torch.ones(1, 8, 8))
            sample["valid"] = torch.arange(64).view(1, 8, 8) < valid
            metric = L1().set_io({"inputs": {"x": "sr", "y": "hr", "y_mask": "valid"}})
            trials[name] = {name: Trial(model, [sample], metric, [], torch.device("cpu"), False)}
        return score_methods(trials, "set", baseline=False)

    assert list(scored((4, 64), (8, 64)).results) == ["a", "b"]  # The second's input is enlarged.
    with pytest.raises(ValueError, match="2 of a, 4 of b"):
        scored((4, 64), (2, 64))
    with pytest.raises(ValueError, match="different targets or masks"):
        scored((4, 64), (4, 60))


def test_runs_that_prepare_their_sets_differently_keep_their_scores(srforge, project):
    project()
    runs = trained("l1", TESTED), trained("mse", "loss._target=MSE", *STANDARDISED, TESTED)
    _, out, errors = srforge("test", *runs, "--json")
    assert "all are scored with those of l1" in errors
    assert_alike(
        json.loads(out)["results"]["test/mse"],
        results(srforge, "test", "mse", "--metrics", "L1")["model"],
    )
    options = "--protocol", "sr-y"
    own = results(srforge, "test", *runs, *options)
    named = results(srforge, "test", *runs, "--on", "test=data/hr,data/lr", *options)
    for key, each in named.items():
        assert_alike(each, own[key])
    status, out, _ = srforge("test", *runs, "--costs", "--report", "r.html", "--format", "markdown")
    assert status == 0 and "| Parameters | GFLOPs | Time, ms |" in out
    assert f"| l1 | {experiment.check('train.yaml').parameters} |" in out

    elsewhere = (
        "dataset.test={_target: ImageFolders, params: {folders: {hr: data/train}, scale: 2}}"
    )
    for command, problem in {
        ("l1", trained("elsewhere", elsewhere)): "have different targets",
        ("l1", "./l1/model_best.safetensors"): "each only once",
        ("l1", "typo"): "typo does not exist",
        ("l1", "grid/loss=L1/seed7"): "seed7 does not exist",
        ("l1", "--on", "data/hr"): "NAME=HR_FOLDER",
        ("l1", "--on", "A=data/hr", "--scale", 3): "3 of --scale, 2 of l1",
        ("l1", "--on", "A=data/hr", "training.lr=1"): "would change nothing",
        ("bicubic", "--on", "A=data/hr"): "--scale 4",
        ("bicubic",): "--on Set5=FOLDER",
    }.items():
        status, _, errors = srforge("test", *command)
        assert status == 2 and problem in errors, command


@pytest.fixture
def started(monkeypatch):
    """The folders of the runs that a sweep starts, which train in this process."""
    folders = []

    def train(arguments):
        folders.append(arguments[0].removeprefix("--out=grid/"))
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", sys.stderr)
            return main(["train", *arguments])

    monkeypatch.setattr(sweeping, "_train_apart", train)
    return folders


def test_a_sweep_checks_first_resumes_and_ends_with_the_table(srforge, project, started):
    command = "sweep", project(), *SHORT, "--out", "grid", "--metrics", "PSNR"
    for options, problem in {
        ("--vary", "loss._target=[L1, MSF]"): "In loss=MSF:",
        ("--vary", "loss._target=L1"): "list of values",
        ("--vary", "system.seed=[1, 2]"): "--seeds",
        ("--on", "A=nowhere"): "nowhere",
        ("--protocol", "sr-z"): "sr-y",
    }.items():
        status, _, errors = srforge(*command, *options)
        assert (status, Path("grid").exists()) == (2, False) and problem in errors

    l1 = "{_target: L1, io: {inputs: {x: sr, y: hr}}}"
    command += "--vary", f"loss=[{l1}, " + "{_target: Charbonnier, params: {epsilon: 0.1}}]"
    assert "±" not in srforge(*command)[1]
    swept = results(srforge, *command, "--seeds", 2)
    assert started == [f"loss={v}/seed{n}" for n in (0, 1) for v in ("L1", "Charbonnier+0.1")]
    assert list(swept) == [
        f"validation/{n}" for n in ("loss=L1", "loss=Charbonnier+0.1", "bicubic")
    ]
    by_hand = trained("hand", "system.seed=1", TESTED)
    alone = results(srforge, "test", by_hand, "--metrics", "PSNR")["model"]
    assert swept["validation/loss=L1"]["runs"]["loss=L1/seed1"] == alone
    assert "different config" in srforge(*command, "training.batch_size=1")[2]
    assert len(started) == 4
    trained("grid/loss=L1/seed1", "system.seed=1", "training.epochs=2")
    assert "seed1 has trained 2 epochs, more than the 1" in srforge(*command, "--seeds", 2)[2]


def test_a_copy_takes_the_free_runs_and_then_that_of_a_killed_one(project, started, monkeypatch):
    Path("grid/train").mkdir(parents=True)
    hold = "import filelock; lock = filelock.FileLock('grid/train/.seed0.lock'); lock.acquire()"
    command = [sys.executable, "-c", f"{hold}; print(flush=True); input()"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other,
        FileLock("grid/train/seed1/.lock") as by_hand,
    ):
        other.stdout.readline()
        events = iter([lambda: (other.kill(), other.wait()), by_hand.release])
        monkeypatch.setattr(sweeping, "sleep", lambda _: next(events)())
        swept = experiment.sweep(project(), SHORT, seeds=3, out="grid")
    assert started == ["train/seed2", "train/seed0", "train/seed1"]
    assert len(swept.runs["train"]) == 3 and not swept.failures


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="Windows has no SIGKILL")
def test_a_run_whose_process_is_killed_does_not_stop_the_others(srforge, project):
    Path("fatal.py").write_text(
        "import os, sys\nfrom srforge.metrics import L1\n"
        "if sys.argv[1:2] == ['train']:\n    os.kill(os.getpid(), 9)\n"
    )
    vary = "--vary", "loss._target=[fatal.L1, L1]"
    status, out, errors = srforge("sweep", project(), *SHORT, *vary, "--out", "grid", "--json")
    assert status == 2 and "1 run(s) failed" in errors and "signal 9" in errors
    assert list(json.loads(out)["results"]) == ["validation/loss=L1", "validation/bicubic"]
