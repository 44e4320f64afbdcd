"""Two processes share `predict`, `score` and `test`, and give the result of one."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from srforge import files
from tests.distributed.test_leaving import CONFIG, exit_codes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


def outcomes(world):
    from srforge import evaluation, experiment, metrics
    from srforge.inference import Predictor, predict

    class Noting(torch.nn.Module):
        def forward(self, image):
            if image.shape[-2] == 12:  # No trial.
                widths.append(image.shape[-1])
            if image.shape[-1] == fatal:
                raise ZeroDivisionError("a fault in the model")
            return 1 - image

    def predicted(source):
        paths = predict(Predictor(Noting(), device="cpu"), source, f"{out}/{source}", world=world)
        return [files.read_image(path).pixels.tolist() for path in paths]

    def scored(source):
        found = evaluation.score(source, source.replace("lr", "hr"), metrics=L1, world=world)
        return found.names, found.summaries

    def attempt(function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    widths, fatal, out, L1 = [], None, f"out{world.size}", [metrics.L1()]
    found = {"predict": predicted("lr"), "widths": sorted(widths)}
    for source in "lr/0.png", "bad", "bad/1.png":
        found[f"predict {source}"] = attempt(predicted, source)
    fatal = 14
    found["fault"] = attempt(predicted, "hr")
    found |= {"score": scored("lr"), "score one": scored("lr/0.png")}
    (run,) = Path("runs").iterdir()
    (tested,) = experiment.compare(
        [run], ["dataset.test=${ref:dataset.training}"], device="cpu", world=world
    )
    found["test"] = tested.names, tested.summaries
    return json.loads(json.dumps(found))


def as_one_of_two(folder):
    from srforge.distributed import join

    os.chdir(folder)
    with join("cpu") as world:
        Path(f"{world.rank}.json").write_text(json.dumps(outcomes(world)))


def test_two_processes_give_the_results_and_the_errors_of_one(tmp_path, monkeypatch):
    from srforge.cli import main
    from srforge.distributed import World

    monkeypatch.chdir(tmp_path)
    for folder in "lr", "hr", "bad":
        for index in range(3):
            image = torch.randint(256, (1, 12, 12 + 2 * index), dtype=torch.uint8)
            files.write_image(f"{folder}/{index}.png", image)
    Path("bad/1.png").write_bytes(Path("bad/1.png").read_bytes()[:80])
    Path("tiny.yaml").write_text(CONFIG)
    assert main(["train", "tiny.yaml"]) == 0

    alone = outcomes(World())
    assert alone["predict"][1] == (255 - files.read_image("lr/1.png").pixels).tolist()
    assert alone["predict bad"].startswith("UnfinishedError: 1 of 3")
    assert alone["fault"] == "ZeroDivisionError: a fault in the model"
    assert exit_codes(as_one_of_two, tmp_path) == [0, 0]
    for rank, widths in enumerate([[12, 16], [14]]):
        assert json.loads(Path(f"{rank}.json").read_text()) == alone | {"widths": widths}
