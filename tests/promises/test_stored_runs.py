"""Run folders that release 0.1.0 wrote, and what that release made of them.

`expected/` holds its predictions, its test scores, and its history once resumed to four epochs.
Never write these files again: they stand for the runs on users' disks.
"""

import json
import shutil
from dataclasses import field, make_dataclass
from pathlib import Path

import pytest

from srforge import experiment, metrics, models, training
from srforge.errors import UserError
from srforge.evaluation import score
from srforge.experiment.build import defaults, settings
from srforge.files import read_image
from srforge.tracking import read_history

RELEASE = Path(__file__).parent / "release_0_1_0"
EXPECTED = json.loads((RELEASE / "expected" / "scores.json").read_text())
RUNS = ["finished", "interrupted", "standardised"]
SMALL = "dataset.test.params.folders.lr=data/small"
ON_CPU = "system.device=cpu"


def change_default(monkeypatch, function, **changes):
    code = function.__code__
    names = code.co_varnames[: code.co_argcount][-len(function.__defaults__) :]
    assert changes.keys() <= set(names)
    values = dict(zip(names, function.__defaults__, strict=True)) | changes
    monkeypatch.setattr(function, "__defaults__", tuple(values.values()))


@pytest.fixture(params=["today", "later"])
def release(request, tmp_path, monkeypatch):
    """Work in a copy of the frozen folders, with today's defaults or with very different ones."""
    shutil.copytree(RELEASE, tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    if request.param == "today":
        return
    more = [("batch_size", int, field(default=3)), ("new_setting", bool, field(default=False))]
    for kind, fields in (settings.Training, more), (settings.System, [("seed", int, 7), more[1]]):
        later = make_dataclass(kind.__name__, fields, bases=(kind,), frozen=True)
        monkeypatch.setattr(f"srforge.experiment.build.resolver.{kind.__name__}", later)
    monkeypatch.setitem(defaults.DEFAULT_NODES, "optimizer", {"_target": "torch.optim.SGD"})
    monkeypatch.setattr(models.Compact, "learning_rate", 0.05)
    change_default(monkeypatch, models.Compact.__init__, depth=1)
    change_default(monkeypatch, training.WarmupCosine.__init__, floor=0.5)
    change_default(monkeypatch, metrics.Charbonnier.__init__, epsilon=0.1)


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_resumes_as_that_release_did(release, name):
    experiment.train(f"{name}.yaml", [ON_CPU, "training.epochs=4"])
    history, expected = read_history(f"runs/{name}"), EXPECTED[name]["resumed"]
    assert len(history) == len(expected) == 4
    for now, then in zip(history, expected, strict=True):
        assert now["lr"] == pytest.approx(then["lr"])
        assert now["training"] == pytest.approx(then["training"], rel=2e-4)
        if name != "standardised":
            assert now["validation"] == pytest.approx(then["validation"], rel=2e-4)
    assert experiment.train(f"{name}.yaml", [ON_CPU, "training.epochs=4"]).epochs_trained == 0


def test_a_released_run_that_has_finished_is_left_alone(release):
    kept = [path for path in Path("runs/finished").iterdir() if path.name != "report.html"]
    before = [path.read_bytes() for path in kept]
    assert experiment.train("finished.yaml", [ON_CPU]).epochs_trained == 0
    assert [path.read_bytes() for path in kept] == before


def test_a_released_run_that_goes_on_gets_a_new_report_and_keeps_the_old(release):
    report, kept = Path("runs/finished/report.html"), Path("runs/finished/report-earlier.html")
    old = report.read_bytes()
    assert experiment.train("finished.yaml", [ON_CPU, "training.epochs=4"]).report == report
    assert "epochs 0 to 3 trained" in report.read_text()
    assert kept.read_bytes() == old
    report.write_text("mine")
    assert experiment.train("finished.yaml", [ON_CPU, "training.epochs=5"]).report is None
    assert (report.read_text(), kept.read_bytes()) == ("mine", old)


def test_a_released_run_still_refuses_another_config(release):
    with pytest.raises(UserError, match=r"training.batch_size: was 16, now 3\n"):
        experiment.train("interrupted.yaml", [ON_CPU, "training.batch_size=3"])


def test_a_released_config_reruns_its_experiment(release):
    experiment.train("runs/finished/config.yaml", [ON_CPU], "again")
    for now, then in zip(read_history("again"), read_history("runs/finished"), strict=True):
        assert now["training"] == pytest.approx(then["training"], rel=2e-4)


@pytest.mark.parametrize("name", RUNS[:2])
def test_a_released_run_is_tested(release, name):
    (scored,) = experiment.evaluate_run(f"runs/{name}", [ON_CPU])
    assert scored.results["model"].summary == pytest.approx(EXPECTED[name]["test"], rel=1e-3)


def test_a_released_run_with_a_standardised_target_is_now_scored_as_its_files_are(release):
    (tested,) = experiment.evaluate_run("runs/standardised", [ON_CPU, SMALL])
    experiment.predict("runs/standardised", "data/small", "large", device="cpu")
    saved = score("large", "data/test", protocol="sr-y", scale=2).results["large"].summary
    assert tested.results["model"].summary == pytest.approx(saved, rel=1e-4)


def test_a_released_run_that_is_now_scored_in_other_units_keeps_a_better_model(release):
    def validated():
        overrides = [ON_CPU, "dataset.test.params.folders.hr=data/val"]
        (tested,) = experiment.evaluate_run("runs/standardised", overrides)
        return tested.results["model"].summary["PSNR"]

    before = validated()
    assert experiment.train("standardised.yaml", [ON_CPU]).epochs_trained
    assert validated() >= before


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_predicts(release, name):
    experiment.predict(f"runs/{name}", "data/small/a.png", "large.png", device="cpu")
    now, then = (read_image(path).pixels.int() for path in ("large.png", f"expected/{name}.png"))
    assert (now - then).abs().max() <= 1
    assert (now != then).float().mean() < 0.01
