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


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_losses_of_a_template_have_not_moved(template, tmp_path):
    overrides = [*SHORT, ADAMW, f"training.lr={RATES.get(template, 1e-3)}"]
    history = read_history(train(init(template, tmp_path), overrides, tmp_path / "run").folder)
    for now, then in zip(history, SNAPSHOT[template], strict=True):
        assert now["training"] == pytest.approx(then["training"], rel=2e-4)
        # Processors round differently, and a pixel of a change map may then cross the threshold.
        slack = 2 if template == "change" else 0
        for name, value in then["validation"].items():
            near = slack if name.endswith((".tp", ".fp", ".fn", ".tn")) else slack / 500
            assert now["validation"][name] == pytest.approx(value, rel=2e-4, abs=near)
