"""Stored runs and model files keep their defaults, whatever those are today."""

import pytest
import yaml

from srforge import experiment, models
from srforge.config.targets import built_in
from srforge.errors import UserError
from srforge.experiment.build.defaults import DEFAULT_NODES
from srforge.experiment.build.editions import (
    LATEST_EDITION,
    Edition,
    _editions,
    current_defaults,
    listed_defaults,
)
from srforge.experiment.build.settings import System, Training
from srforge.tracking import read_history
from tests.experiment.conftest import project  # noqa: F401
from tests.promises.test_stored_runs import change_default

REMEDY = "Bring srforge/experiment/build/editions.yaml up to date, as its first lines say."


def test_the_latest_edition_holds_the_settings_and_parts_of_today():
    latest = Edition.numbered(LATEST_EDITION)
    assert latest.training == current_defaults(Training), REMEDY
    assert latest.system == current_defaults(System), REMEDY
    assert latest.parts == DEFAULT_NODES, REMEDY


def test_a_class_of_the_release_gains_no_option_without_a_value_for_that_release():
    for name in _editions()["options"]:
        if target := built_in(name):
            assert current_defaults(target).keys() <= listed_defaults(target).keys(), REMEDY


def test_a_new_built_in_keeps_its_defaults_without_being_listed(project, monkeypatch):  # noqa: F811
    class Fresh(models.Compact):
        def __init__(self, layers=1):
            super().__init__(2, features=4, depth=layers)
            self.layers = layers

    Fresh.__module__ = "srforge.models.networks.fresh"
    monkeypatch.setattr(models, "Fresh", Fresh, raising=False)
    monkeypatch.setattr(models, "__all__", [*models.__all__, "Fresh"])
    overrides = ["model._target=Fresh", "dataset.test=${dataset.validation}"]
    run = experiment.train(project(), overrides).folder
    monkeypatch.setattr(Fresh.__init__, "__defaults__", (3,))
    for epochs in 3, 4:
        assert experiment.train(project(), [*overrides, f"training.epochs={epochs}"]).epochs_trained
    assert experiment.evaluate_run(run)
    alone = (run / "model_last.safetensors").rename("alone.safetensors")
    assert experiment.load_model(alone).model.layers == 1
    assert (
        experiment.load_model(experiment.train(project(), overrides, "new").folder).model.layers
        == 3
    )


def test_a_run_keeps_a_default_that_had_changed_since_the_release(project, monkeypatch):  # noqa: F811
    config, today = project("", {", depth: 0": ""}), models.Compact.__init__.__defaults__
    with monkeypatch.context() as then:
        change_default(then, models.Compact.__init__, depth=1)
        run = experiment.train(config).folder
    assert models.Compact.__init__.__defaults__ == today
    assert experiment.train(config, ["training.epochs=3"]).epochs_trained == 1
    assert experiment.load_model(run).model.reach == 3


def test_a_warm_start_gets_a_tenth_of_the_rate(project):  # noqa: F811
    first = experiment.train(project(), out="first").folder
    tuned = experiment.train(project(), [f"training.init_from={first}"], out="tuned").folder
    rates = [[epoch["lr"] for epoch in read_history(run)] for run in (first, tuned)]
    assert rates[1] == pytest.approx([rate / 10 for rate in rates[0]])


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
