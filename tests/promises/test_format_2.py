"""A run folder of checkpoint and model file format 2, with SOAP's state, and what was made of it.

Never write these files again: they stand for the runs on users' disks.
"""

import json
import shutil
from pathlib import Path

import pytest

from srforge import experiment
from srforge.files import read_image
from srforge.tracking import read_history
from srforge.training.state.checkpoint import read_checkpoint
from tests.promises.test_stored_runs import ON_CPU, release  # noqa: F401

FROZEN = Path(__file__).parent / "format_2"
EXPECTED = json.loads((FROZEN / "scores.json").read_text())


@pytest.fixture(autouse=True)
def _beside_the_data(release):  # noqa: F811
    shutil.copytree(FROZEN, ".", dirs_exist_ok=True)


def test_it_resumes():
    assert read_checkpoint(Path("run/checkpoint_last.pth"))["format_version"] == 2
    assert experiment.train("run.yaml", [ON_CPU, "training.epochs=3"], "run").epochs_trained == 1
    for part, then in EXPECTED["resumed"].items():
        assert read_history("run")[-1][part] == pytest.approx(then, rel=1e-3)


def test_it_is_tested_and_predicts():
    (scored,) = experiment.evaluate_run("run", [ON_CPU])
    assert scored.results["model"].summary == pytest.approx(EXPECTED["test"], rel=1e-3)
    experiment.predict("run", "data/small/a.png", "large.png", device="cpu")
    now, then = (read_image(path).pixels.int() for path in ("large.png", "predicted.png"))
    assert (now - then).abs().max() <= 1
