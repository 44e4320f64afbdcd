"""Seeded losses of each template, under AdamW.

A change that only rearranges code must not move them. One that means to, such as a better default,
replaces the figures of the templates that it concerns and says why in its commit.
"""

import json
from pathlib import Path

import pytest

from srforge.experiment import TEMPLATES, init, train
from srforge.tracking import read_history

SNAPSHOT = json.loads((Path(__file__).parent / "template_losses.json").read_text())
SHORT = ["training={epochs: 2, steps_per_epoch: 3, batch_size: 2}", "system.device=cpu"]
# Rounding decides SOAP's first eigenvectors, so its losses differ between processors.
ADAMW = "optimizer={_target: default_optimizer, params: {kind: adamw}}"
RATES = {"sisr": 3e-3, "multiframe": 7e-4, "multispectral": 2e-3, "gan": 2e-4}
# The parts with which a template's figures were taken, where it now has others.
THEN = {
    "multiframe": [
        "register={_target: ChooseClearestImages, params: {count: 4}}",
        "model=null",
        "model={_target: HighResNet, params: {scale: 3, features: 16, blocks: 1}, "
        "io: {inputs: {lrs: lrs, alphas: alphas}, outputs: sr}}",
    ]
}


def short_history(template, folder, parts=()):
    overrides = [*SHORT, ADAMW, f"training.lr={RATES.get(template, 1e-3)}"]
    overrides += parts
    return read_history(train(init(template, folder), overrides, folder / "run").folder)


def test_the_losses_of_the_realworld_template_have_not_moved(tmp_path):
    # JPEG turns a processor's rounding into whole levels, so these have more slack than the rest.
    first, second = short_history("realworld", tmp_path)
    assert first["training"] == pytest.approx({"L1": 0.13006}, rel=5e-3)
    expected = {"L1": 0.1262, "GANGeneratorLoss": 0.6768, "GANDiscriminatorLoss": 0.6934}
    assert second["training"] == pytest.approx(expected, rel=5e-3)
    assert second["validation"]["PSNR"] == pytest.approx(16.213, abs=0.05)


def test_the_losses_of_the_multiframe_template_have_not_moved(tmp_path):
    # The network starts as a mean of the frames, and only long steps make its layers show.
    first, second = short_history("multiframe", tmp_path, ["training.lr=0.02"])
    assert first["training"] == pytest.approx({"cL1": 0.032933}, rel=2e-3)
    assert second["training"] == pytest.approx({"cL1": 0.029430}, rel=2e-3)
    assert second["validation"] == pytest.approx({"cPSNR": 25.507, "cSSIM": 0.79696}, rel=2e-3)


def test_the_losses_of_the_segmentation_template_have_not_moved(tmp_path):
    losses = short_history("segmentation", tmp_path)[1]["training"]
    assert (losses["CrossEntropy"], losses["DiceLoss"]) == pytest.approx((1.126, 0.2309), rel=2e-3)


@pytest.mark.parametrize("template", sorted({*TEMPLATES} - {"realworld", "segmentation"}))
def test_the_losses_of_a_template_have_not_moved(template, tmp_path):
    history = short_history(template, tmp_path, THEN.get(template, []))
    for now, then in zip(history, SNAPSHOT[template], strict=True):
        assert now["training"] == pytest.approx(then["training"], rel=2e-4)
        # Processors round differently, and a pixel of a change map may then cross the threshold.
        slack = 2 if template == "change" else 0
        for name, value in then["validation"].items():
            near = slack if name.endswith((".tp", ".fp", ".fn", ".tn")) else slack / 500
            assert now["validation"][name] == pytest.approx(value, rel=2e-4, abs=near)
