"""A stored run may name a built-in by the full path of a file that it has since left."""

import pytest

from srforge import experiment
from srforge.config.targets import built_in
from srforge.errors import UserError
from tests.experiment.conftest import project  # noqa: F401

OLD = {
    "Compact": "srforge.models.compact.Compact",
    "ImageFolders": "srforge.dataset.image_folders.ImageFolders",
}


@pytest.fixture
def config(project):  # noqa: F811
    return project("", OLD)


def test_a_new_config_is_offered_the_bare_name(config):
    with pytest.raises(UserError, match="only its bare name: Compact"):
        experiment.check(config)


def test_a_stored_run_resumes_tests_and_predicts(config, monkeypatch):
    with monkeypatch.context() as then:  # When the files were still there.
        then.setattr("srforge.config.targets._import", lambda name, _: built_in(name))
        run = experiment.train(config).folder
    assert OLD["Compact"].encode() in (run / "model_best.safetensors").read_bytes()

    assert experiment.train(config, ["training.epochs=3"]).epochs_trained == 1
    for trust in False, True:
        assert experiment.evaluate_run(run, ["dataset.test=${dataset.validation}"], trust=trust)
        assert len(experiment.predict(run, "data/lr", f"large_{trust}", trust=trust)) == 3
