import re

import pytest

from srforge.errors import UserError
from srforge.experiment import check, train

TRAINING = "dataset.training.params"
SR_Y = "validation_metrics={_target: protocol, params: {name: sr-y}, io: {inputs: {x: sr, y: hr}}}"
DOUBLE = "{_target: Multiply, params: {value: 2}, io: {inputs: {image: lr}}}"


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        ([f"{TRAINING}.folders={{hr: data/hr, lr: data/lr}}"], "3 of the 3 samples"),
        (["dataset.test=${dataset.training}"], "samples of dataset.test"),
        (["model.io.inputs.image=hr", "model.params.scale=1"], "the very target of L1"),
        ([SR_Y, "validation_metrics.params.scale=4"], "Give it scale: 2"),
    ],
)
def test_an_unusual_config_gets_one_warning(project, caplog, overrides, text):
    check(project(), overrides)
    [warning] = caplog.messages
    assert text in warning


NOISE = "{_target: GaussianNoise, params: {sigma: 0.1}, io: {inputs: {image: hr}}}"


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        (
            [f"{TRAINING}.max_value=100"],
            "(max_value 100) and in dataset.validation (max_value 255)",
        ),
        ([f"{TRAINING}.transforms={DOUBLE}"], "(max_value 255, Multiply(value=2))"),
        (["validation_metrics={_target: PSNR, io: {inputs: {x: hr, y: hr}}}"], "with itself"),
        (
            ["model.io.inputs.image=hr", "model.params.scale=1", f"{TRAINING}.transforms={NOISE}"],
            "GaussianNoise degrades 'hr', which is both",
        ),
    ],
)
@pytest.mark.parametrize("command", [check, train])
def test_a_config_that_would_give_wrong_scores_is_refused(project, command, overrides, text):
    with pytest.raises(UserError, match=re.escape(text)):
        command(project(), overrides)


def test_training_warns_too(project, caplog):
    train(project(), ["dataset.validation=${ref:dataset.training}"])
    assert "will flatter the model" in caplog.text


def test_a_sound_config_gets_none(project, caplog):
    files = f"{{folders: {{hr: data/hr}}, scale: 2, transforms: {DOUBLE}}}"
    tiles = (
        "_tiles: {_target: PatchedDataset, params: {field_sizes: {hr: 24}, "
        f"dataset: {{_target: ImageFolders, params: {files}}}}}}}\n"
    )
    split = "dataset.{}={{_target: SubsetDataset, params: {{dataset: '${{ref:_tiles}}', {}: 2}}}}"
    parts = [split.format("training", "stop"), split.format("validation", "start")]
    check(project(tiles), [*parts, SR_Y, "validation_metrics.params.scale=2"])
    assert caplog.messages == []
