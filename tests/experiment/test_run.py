import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from srforge.config import load
from srforge.errors import UserError
from srforge.evaluation.scoring.trial import Trial
from srforge.experiment import Experiment, build_metrics, evaluate_run, train
from srforge.files import read_image, write_image
from srforge.files.weights import read_weights
from srforge.tracking import read_history
from srforge.training import GradientClip, PyTorchModelSaver
from tests.evaluation.conftest import held

RUN = Path("runs/train")

INTERRUPTER = """
import os
from srforge.training import Hook

class Interrupter(Hook):
    def on_epoch_start(self, ctx):
        if ctx.epoch == 1 and os.path.exists("interrupt"):
            raise KeyboardInterrupt
"""


def weights(folder, name="model_last"):
    return read_weights(Path(folder, f"{name}.safetensors"))


def contents(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.glob("[!.]*") if p.is_file()}


def test_the_saved_config_has_the_defaults_and_reruns_the_experiment(project):
    run = train(project("_n: 1\nsize: 2\n"), ["training.batch_size=${size}", "size=3"])
    assert (run.folder, run.epochs_trained) == (RUN, 2)
    saved = load(RUN / "config.yaml")
    assert (saved.training.batch_size, saved.training.lr, saved.system.seed) == (3, 4e-3, 0)

    train(RUN / "config.yaml", out="again")
    torch.testing.assert_close(weights("again"), weights(RUN), rtol=0, atol=0)
    assert train(RUN / "config.yaml", out=RUN).epochs_trained == 0
    train(RUN / "config.yaml", ["system.seed=1"], out="other")
    assert not torch.equal(weights("other")["body.0.weight"], weights(RUN)["body.0.weight"])


def test_keys_used_by_an_alias_or_before_an_override_are_no_typos(project):
    more = "common: &c {seed: 3}\nsystem: *c\nsize: 2\nhalf: ${size}\n"
    config = project(more, {"batch_size: 2": "batch_size: '${half}'"})
    train(config, ["training.batch_size=1"])
    assert train(RUN / "config.yaml", out=RUN).epochs_trained == 0
    assert load(RUN / "config.yaml").system.seed == 3


def test_the_same_call_resumes_and_then_leaves_the_run_alone(project):
    Path("interrupter.py").write_text(INTERRUPTER)
    config = project("hooks: [{_target: interrupter.Interrupter}]\n")
    train(config, out="unbroken")
    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        train(config)
    Path("interrupt").unlink()
    assert train(config).epochs_trained == 1
    torch.testing.assert_close(weights(RUN), weights("unbroken"), rtol=0, atol=0)

    before = contents(RUN)
    assert train(config, ["system.device=cpu"]).epochs_trained == 0
    assert train(config, ["training.epochs=1"]).epochs_trained == 0
    assert contents(RUN) == before
    # The saved config finds the module that lay beside the first one.
    assert Experiment(RUN / "config.yaml").resolver.folders[-1] == Path()


def test_what_may_change_continues_the_run(project, caplog):
    config = project("n: 2\n", {"epochs: 2": "epochs: '${n}'"})
    train(config)
    changes = ["n=3", "system.device=cpu", "training.num_workers=1", "tracker._target=NullTracker"]
    with caplog.at_level("INFO"):
        assert train(config, [*changes, "training.lr=0.004"]).epochs_trained == 1
    assert "schedule" in caplog.text
    assert [record["epoch"] for record in read_history(RUN)] == [0, 1, 2]
    assert load(RUN / "config.yaml").training.epochs == 3


def test_a_different_config_is_refused_with_what_differs(project):
    config = project("weight: 1\n")
    train(config, ["loss.params.weight=${weight}"])
    before = contents(RUN)
    with pytest.raises(UserError, match=r"(?s)loss.params.weight: was 1, now 2.*--out"):
        train(config, ["loss.params.weight=${weight}", "weight=2"])
    with pytest.raises(UserError, match=r"loss.params.weight: was 1, now .*ref"):
        train(config, ["loss.params.weight=${ref:weight}"])
    assert contents(RUN) == before


@pytest.mark.parametrize("change", ["removed", "replaced", "one bit"])
def test_a_run_does_not_go_on_with_other_data(project, change):
    # Files of this kind keep their size whatever they hold.
    for path in Path("data/hr").iterdir():
        write_image(path.with_suffix(".bmp"), read_image(path).pixels)
        path.unlink()
    train(project(), ["training.epochs=1"])
    shutil.copytree("data", "copy", copy_function=shutil.copyfile)
    if change == "removed":
        Path("data/train/c.png").unlink()
    elif change == "replaced":
        write_image("data/train/c.png", torch.zeros(3, 24, 24, dtype=torch.uint8))
    else:
        write_image("data/hr/c.bmp", read_image("data/hr/c.bmp").pixels ^ 1)
    before, split = contents(RUN), "validation" if change == "one bit" else "training"
    with pytest.raises(UserError, match=rf"(?s)dataset.{split}.*has changed.*init_from"):
        train(project())
    assert contents(RUN) == before

    shutil.rmtree("data")
    Path("copy").rename("data")
    assert train(project()).epochs_trained == 1


MOVABLE = {
    "{hr: data/train}": "{hr: '${data}/train'}",
    "{hr: data/hr, lr: data/lr}}": "{hr: '${data}/hr', lr: '${data}/lr'}}\n"
    "  test: {_target: ImageFolders, params: {folders: {hr: '${data}/hr'}, scale: 2}}",
}


@pytest.mark.parametrize("written", ["{}", "${{oc.env:SR_DATA}}"])
def test_a_run_follows_data_that_has_moved(project, monkeypatch, written):
    def move(old, new):
        Path(old).rename(new)
        monkeypatch.setenv("SR_DATA", new)
        return project(f"data: {written.format(new)}\n", MOVABLE)

    first = train(move("data", "one"), ["training.epochs=1"])
    config = move("one", "two")
    with pytest.raises(UserError, match=r"changed:\n  system.seed: was 0, now 1\nChoose"):
        train(config, ["system.seed=1"])
    assert train(config).epochs_trained == 1
    assert train(move("two", "three")).epochs_trained == 0
    assert len(evaluate_run(first.folder, trust="oc.env" in written)[0].names) == 3


def test_new_paths_to_other_files_are_refused(project):
    # Names and sizes are the same in both folders.
    for folder in ("one", "two"):
        write_image(f"{folder}/a.bmp", torch.randint(256, (3, 24, 24), dtype=torch.uint8))
    dataset = "{_target: ImageFolders, params: {folders: {hr: one}}}"
    stats = f"_stats: {{_target: channel_mean_std, params: {{dataset: {dataset}, field: hr}}}}\n"
    after = "postprocessing: {_target: Standardize, params: {stats: '${ref:_stats}'}, io: "
    config = project(stats + after + "{inputs: {image: sr}}}\n", {"data/train": "one"})
    train(config, ["training.epochs=1"])
    for key in ("dataset.training", "_stats.params.dataset"):
        with pytest.raises(UserError, match=rf'(?s){key}.*now "two".*not hold the same files'):
            train(config, ["training.epochs=1", f"{key}.params.folders.hr=two"])


def test_a_change_behind_a_reference_is_a_different_config(project):
    config = project("weight: 1\n")
    train(config, ["loss.params.weight=${ref:weight}"])
    with pytest.raises(UserError, match="weight: was 1, now 2"):
        train(config, ["loss.params.weight=${ref:weight}", "weight=2"])


def test_the_environment_is_compared_but_not_written_down(project, monkeypatch):
    overrides = ["loss.params.name=${oc.env:SR_NAME}"]
    monkeypatch.setenv("SR_NAME", "hidden")
    train(project(), overrides)
    assert "hidden" not in (RUN / "config.yaml").read_text()
    monkeypatch.setenv("SR_NAME", "other")
    with pytest.raises(UserError, match="environment variable"):
        train(project(), overrides)


def test_files_that_no_run_wrote_are_not_overwritten(project):
    Path("config.yaml").write_text("mine: 1")
    with pytest.raises(UserError, match="did not write"):
        train(project(), out=".")
    assert Path("config.yaml").read_text() == "mine: 1"


def test_a_given_optimizer_and_scheduler_are_completed(project):
    more = (
        "optimizer: {_target: torch.optim.SGD, params: {momentum: 0.9}}\n"
        "lr_scheduler: {_target: torch.optim.lr_scheduler.StepLR, params: {step_size: 1}}\n"
    )
    train(project(more), ["training.lr=0.5", "training.epochs=3"], "steps")
    train(project("lr_scheduler: null\n"), out="constant")
    rates = [record["lr"] for record in read_history("steps")]
    assert rates == pytest.approx([0.5, 0.05, 0.005])
    assert [record["lr"] for record in read_history("constant")] == [4e-3, 4e-3]


def test_parts_may_name_what_they_would_be_given(project):
    more = """
optimizer:
  _target: torch.optim.Adam
  params: {params: '${ref:model}.trainable_params()', lr: 0.25}
lr_scheduler:
  _target: torch.optim.lr_scheduler.ExponentialLR
  params: {optimizer: '${ref:optimizer}', gamma: 0.5}
"""
    train(project(more))
    assert [record["lr"] for record in read_history(RUN)] == [0.25, 0.125]


def test_a_trainer_with_two_criteria_gets_the_rest(project):
    more = """
validation_metrics: {_target: PSNR, io: {inputs: {x: sr, y: hr}}}
trainer:
  _target: srforge.training.PyTorchTrainer
  params:
    training_criterion: ${ref:loss}
    validation_criterion: ${ref:validation_metrics}
    hooks: [{_target: GradientClip, params: {max_norm: 1}}]
"""
    train(project(more))
    record = read_history(RUN)[-1]
    assert (list(record["training"]), list(record["validation"])) == (["L1"], ["PSNR"])
    kinds = {type(hook) for hook in Experiment("train.yaml").get("trainer").hooks}
    assert {GradientClip, PyTorchModelSaver} <= kinds


def test_settings_reach_the_runners(project):
    settings = ["system.precision=bf16", "training.gradient_accumulation_steps=2"]
    computed = "training.epochs={_target: builtins.round, params: {number: 6.8}}"
    experiment = Experiment(project(), [*settings, computed])
    assert experiment.training.epochs == 7
    trainer = experiment.trainer
    runner = trainer.training_epoch_runner
    assert (runner.precision, runner.gradient_accumulation_steps) == ("bf16", 2)
    assert trainer.validation_epoch_runner.precision == "fp32"


def test_a_stop_condition_ends_the_run_for_good(project):
    more = "stop_condition:\n  _target: ValidationLossDidNotImprove\n"
    config = project(more + "  params: {patience: 1, min_delta: 9}\n")
    assert train(config, ["training.epochs=5"]).epochs_trained == 2
    assert train(config, ["training.epochs=5"]).epochs_trained == 0


def test_a_warm_start_begins_with_the_weights_of_a_run(project):
    train(project(), out="first")
    train(project(), ["training.init_from=first", "training.lr=1e-12", "system.seed=5"], "second")
    torch.testing.assert_close(weights("second"), weights("first", "model_best"))


@pytest.mark.parametrize(
    "optimizers", ["", "    optimizer_D: ${ref:slow}\nslow: {_target: torch.optim.SGD}\n"]
)
def test_each_network_of_a_gan_gets_an_optimizer_and_a_schedule(project, optimizers):
    generator = "{_target: Compact, params: {scale: 2, features: 4, depth: 0}}"
    judge = "{_target: UNetDiscriminatorSN, params: {features: 2}}"
    model = (
        f"model={{_target: GANModel, params: {{generator: {generator}, discriminator: {judge}}}}}"
    )
    runner = """
training_runner:
  _target: GANTrainingRunner
  params:
    d_criterion: {_target: GANDiscriminatorLoss}
    g_criterion: {_target: GANGeneratorLoss}
"""
    experiment = Experiment(project(runner + optimizers), [model])
    trainer = experiment.get("trainer")
    networks = trainer.model.generator, trainer.model.discriminator
    for network, optimizer, schedule in zip(
        networks, trainer.training_epoch_runner.optimizers, trainer.lr_scheduler, strict=True
    ):
        assert set(optimizer.param_groups[0]["params"]) == set(network.parameters())
        assert schedule.optimizer is optimizer
    with pytest.raises(UserError, match="needs training_runner"):
        train(project(), [model])


def test_the_command_runs_unchanged_under_torchrun(project):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "srforge", "train", project(), "system.device=cpu"]
    done = subprocess.run([sys.executable, *launch, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Run folder") == 1

    # Two processes share three validation images, and must score them as one process does.
    experiment = Experiment(RUN / "config.yaml")
    experiment.model.load_state_dict(weights(RUN, "model_best"))
    errors = [(experiment.model(b.lr) - b.hr).abs().mean() for b in experiment.validation_batches]
    summary = json.loads((RUN / "summary.json").read_text())
    assert summary["best_losses"]["raw"]["L1"] == pytest.approx(sum(errors).item() / 3, rel=1e-5)


@pytest.mark.parametrize("deleted", ["checkpoint_last.pth", "checkpoint_*.pth"])
def test_a_run_without_its_checkpoint_is_not_overwritten(project, deleted):
    train(project())
    for path in RUN.glob(deleted):
        path.unlink()
    before = {path: path.read_bytes() for path in RUN.iterdir()}
    with pytest.raises(UserError, match=r"no checkpoint_last\.pth"):
        train(project(), ["training.epochs=3"])
    assert {path: path.read_bytes() for path in RUN.iterdir()} == before


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl", "report.html"])
def test_another_program_s_results_are_not_overwritten(project, name):
    Path("data", name).write_text("{}")
    with pytest.raises(UserError, match=name):
        train(project(), out="data")
    assert Path("data", name).read_text() == "{}"


def test_a_run_s_report_predicts_only_ten_images_again(project, monkeypatch):
    for number in range(13):
        write_image(f"data/many/{number}.png", torch.randint(256, (3, 24, 24), dtype=torch.uint8))
    seen, view = [], Trial.view
    monkeypatch.setattr(Trial, "view", lambda *given: seen.append(given) or view(*given))
    config = project(replace={"{hr: data/hr, lr: data/lr}": "{hr: data/many}, scale: 2"})
    report = train(config, ["training.epochs=1"]).report
    assert len(seen) == len(held(report)[0]) == 10
    assert "holds 10 of these 13 images" in report.read_text("utf-8")


def test_a_report_that_has_been_changed_is_kept(project, caplog):
    train(project())
    assert train(project(), ["training.epochs=3"]).report
    (RUN / "report.html").write_text("mine")
    assert train(project(), ["training.epochs=4"]).report is None
    assert (RUN / "report.html").read_text() == "mine"
    assert "is kept" in caplog.text


def test_the_config_of_a_shortened_run_reruns_it(project):
    steps = "{_target: torch.optim.lr_scheduler.MultiStepLR, params: {milestones: [12, 25]}}"
    train(project(f"lr_scheduler: {steps}\n", {"epochs: 2": "epochs: 30"}), ["training.epochs=2"])
    assert train(RUN / "config.yaml", out="again").epochs_trained == 2


def test_a_file_of_metrics_may_list_bare_names(project):
    Path("m.yaml").write_text("metrics: [L1, {_target: PSNR}]")
    assert [metric.name for metric in build_metrics(["m.yaml"]).losses] == ["L1", "PSNR"]
