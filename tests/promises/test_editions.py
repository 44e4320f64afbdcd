"""A default cannot change, or a setting appear, without a word on what stored runs get."""

import importlib

import pytest
import yaml

from srforge import experiment
from srforge.config.targets import BUILT_IN
from srforge.errors import UserError
from srforge.experiment.build.defaults import DEFAULT_NODES
from srforge.experiment.build.editions import LATEST_EDITION, Edition, current_defaults
from srforge.experiment.build.settings import System, Training
from tests.experiment.conftest import project  # noqa: F401

REMEDY = "Bring srforge/experiment/build/editions.yaml up to date, as its first lines say."
# Exported for use from Python; no config builds them.
NOT_NODES = {
    *("Criterion", "MetricEntry", "MetricScores", "sum_and_count", "strict_json", "TrackerGroup"),
    *("FieldSummary", "RunnerContext", "TrainerContext", "TrainingBatches", "EvaluationBatches"),
}


def test_the_latest_edition_holds_the_settings_and_parts_of_today():
    latest = Edition.numbered(LATEST_EDITION)
    assert latest.training == current_defaults(Training), REMEDY
    assert latest.system == current_defaults(System), REMEDY
    assert latest.parts == DEFAULT_NODES, REMEDY


@pytest.mark.parametrize("package", BUILT_IN)
def test_the_latest_edition_holds_the_options_of_today(package):
    latest, module = Edition.numbered(LATEST_EDITION), importlib.import_module(package)
    for name in set(module.__all__) - NOT_NODES:
        if callable(target := getattr(module, name)) and target.__module__.startswith("srforge"):
            listed = latest.options_of(target).items()
            unlisted = [each for each in current_defaults(target).items() if each not in listed]
            assert not unlisted, f"{name}: {REMEDY}"


def test_a_run_keeps_the_rate_of_its_model_but_not_one_that_it_was_given(project, monkeypatch):  # noqa: F811
    experiment.train(project(), out="own")
    experiment.train(project(), ["training.lr=0.01"], out="given")
    monkeypatch.setattr("srforge.models.Compact.learning_rate", 0.05)
    assert experiment.train(project(), ["training.epochs=3"], out="own").epochs_trained == 1
    with pytest.raises(UserError, match=r"training.lr: was 0.01, now 0.05"):
        experiment.train(project(), out="given")


def test_a_run_of_a_later_edition_is_refused(project):  # noqa: F811
    path = experiment.train(project()).folder / "config.yaml"
    saved = yaml.safe_load(path.read_text())
    saved["_defaults"]["edition"] += 1
    path.write_text(yaml.safe_dump(saved))
    with pytest.raises(UserError, match="Use the release that wrote it"):
        experiment.train(project())
