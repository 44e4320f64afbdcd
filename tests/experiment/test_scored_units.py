"""`test` gives the scores of the files that `predict` saves, and validation is in their units."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from srforge import metrics
from srforge.errors import UserError
from srforge.evaluation import score
from srforge.experiment import check, evaluate_run, predict, train
from srforge.files import list_images, read_image, to_grey, write_image
from tests.metrics.conftest import backbones  # noqa: F401

IO = "io: {inputs: {x: sr, y: hr}}"
BOTH = "io: {inputs: [{image: lr}, {image: hr}]}"
STANDARDIZE = f"{{_target: Standardize, params: {{mean: [0.4, 0.5, 0.6], std: 0.5}}, {BOTH}}}"
TIMES = (
    "{{_target: Multiply, params: {{value: {}}}, "
    + BOTH.replace("{", "{{").replace("}", "}}")
    + "}}"
)
TEST = "dataset.test=${dataset.validation}"


def validated(*nodes):
    params = f"{{losses: [{', '.join(nodes)}]}}"
    return f"validation_metrics={{_target: LossCombiner, params: {params}, {IO}}}"


def transformed(*steps):
    listed = f"[{', '.join(steps)}]"
    return [f"dataset.{each}.params.transforms={listed}" for each in ("training", "validation")]


def rewrite(convert, *folders):
    for path in (path for folder in folders for path in list_images(f"data/{folder}")):
        write_image(path, convert(read_image(path).pixels))


def saved_psnr(run, peak=255):
    """By NumPy alone, from the files that the model file predicts."""
    predict(run.folder, "data/lr", "saved")
    errors = [
        np.mean(
            (
                read_image(f"saved/{n}.png").pixels.double()
                - read_image(f"data/hr/{n}.png").pixels.double()
            ).numpy()
            ** 2
        )
        for n in "abc"
    ]
    return np.mean([10 * math.log10(peak**2 / error) for error in errors])


@pytest.mark.parametrize(
    ("steps", "metric"),
    [
        ([], "{_target: PSNR}"),
        ([STANDARDIZE], "{_target: PSNR}"),
        ([STANDARDIZE], "{_target: protocol, params: {name: rgb}}"),
        ([TIMES.format(0.5)], "{_target: PSNR}"),
        ([TIMES.format(255), STANDARDIZE], "{_target: PSNR, params: {data_range: 1}}"),
        ([TIMES.format(255)], "{_target: PSNR, params: {data_range: 255}}"),
    ],
)
def test_a_normalised_target_is_scored_in_the_units_of_its_files(project, caplog, steps, metric):
    run = train(project(), [*transformed(*steps), validated(metric), TEST])
    (tested,) = evaluate_run(run.folder)
    expected = saved_psnr(run)
    assert tested.results["model"].summary["PSNR"] == pytest.approx(expected, abs=2e-3)
    bicubic = score("data/hr", "data/hr", lr="data/lr").results["bicubic"].summary["PSNR"]
    assert tested.results["bicubic"].summary["PSNR"] == pytest.approx(bicubic, abs=2e-3)
    # Outside a protocol, validation neither clips nor rounds.
    assert run.summary["best_losses"]["raw"]["PSNR"] == pytest.approx(expected, abs=0.2)
    assert not caplog.messages


@pytest.mark.parametrize("grey", [False, True])
def test_every_score_of_a_test_is_that_of_the_saved_pixels(project, grey):
    # Black and white make the model overshoot, which saving clips.
    rewrite(lambda pixels: (pixels > 127).to(torch.uint8) * 255, "hr", "lr")
    if grey:
        for path in "data/hr/a.png", "data/lr/a.png":
            Image.fromarray(to_grey(read_image(path).pixels)[0].numpy()).save(path)
    names = ["L1", "MSE", "PSNR", "SSIM", "MGE", "TotalVariation"]
    run = train(
        project(), [validated(*(f"{{_target: {n}}}" for n in names)), TEST, "training.lr=0.03"]
    )
    (tested,) = evaluate_run(run.folder)
    predict(run.folder, "data/lr", "saved")
    scored = score("saved", "data/hr", metrics=[getattr(metrics, name)() for name in names])
    for name, values in scored.results["saved"].images.items():
        assert tested.results["model"].images[name] == pytest.approx(values, rel=1e-3)
    assert run.summary["best_losses"]["raw"]["L1"] > 1.02 * scored.results["saved"].summary["L1"]


def test_a_protocol_rounds_to_the_levels_of_16_bit_files(project):
    rewrite(lambda pixels: (pixels.int() // 8 + 30000).to(torch.uint16), "train", "hr", "lr")
    run = train(project(), [validated("{_target: protocol, params: {name: rgb}}"), TEST])
    expected = saved_psnr(run, 65535)
    assert expected > 70  # Rounding to 8 bits would leave about 59 dB.
    assert run.summary["best_losses"]["raw"]["PSNR"] == pytest.approx(expected, abs=0.05)
    (tested,) = evaluate_run(run.folder)
    assert tested.results["model"].summary["PSNR"] == pytest.approx(expected, abs=0.05)
    assert "0..65535" in tested.protocol["description"]


@pytest.mark.parametrize("deep", ["c", "bc"])
@pytest.mark.parametrize("metric", ["{_target: PSNR}", "{_target: protocol, params: {name: rgb}}"])
def test_each_file_of_a_set_that_mixes_depths_is_rounded_to_its_own(project, deep, metric):
    for name in deep:
        for folder, side, level in ("lr", 12, 30000), ("hr", 24, 30010):
            pixels = torch.full((3, side, side), level).to(torch.uint16)
            write_image(f"data/{folder}/{name}.png", pixels)
    run = train(project(), [validated(metric), TEST])
    (tested,) = evaluate_run(run.folder)
    exact = 20 * math.log10(65535 / 10)  # Rounding to 8 bits would leave 61 dB of these 76.
    assert tested.results["bicubic"].images["c"]["PSNR"] == pytest.approx(exact, abs=0.01)
    assert "their own levels" in tested.protocol["description"]
    predict(run.folder, "data/lr", "saved")
    saved = score("saved", "data/hr").results["saved"]
    for name, values in tested.results["model"].images.items():
        assert values["PSNR"] == pytest.approx(saved.images[name]["PSNR"], abs=0.01)
    if "protocol" in metric:
        validation = run.summary["best_losses"]["raw"]["PSNR"]
        assert validation == pytest.approx(saved.summary["PSNR"], abs=0.01)


def test_a_target_that_is_luma_already_is_not_taken_for_a_grey_file(project):
    luma = [*transformed(f"{{_target: ToLuma, {BOTH}}}"), "model.params.channels=1"]
    found = [
        train(
            project(),
            [*luma, validated(f"{{_target: protocol, params: {{name: {name}, scale: 2}}}}")],
            name,
        )
        for name in ("sr-y", "sr-y-float")
    ]
    rounded, unrounded = (run.summary["best_losses"]["raw"]["PSNR"] for run in found)
    assert unrounded == pytest.approx(rounded, abs=0.05)


def test_metrics_that_want_different_units_are_refused(project):
    stated = "{_target: PSNR, params: {data_range: 2}}"
    check(project(), [*transformed(STANDARDIZE), validated(stated)])
    with pytest.raises(UserError, match=r"SSIM scores 'hr' in the units of its files, but PSNR"):
        check(project(), [*transformed(STANDARDIZE), validated(stated, "{_target: SSIM}")])


@pytest.mark.parametrize(
    ("trained", "params", "message"),
    [
        ([STANDARDIZE], "", "lacks the transform Standardize"),
        ([TIMES.format(2)], f", transforms: {TIMES.format(3)}", r"Multiply with \{'value': 2\}"),
        ([], f", transforms: {STANDARDIZE}", "adds the transform Standardize"),
        ([], ", max_value: 200", "lacks max_value: 255"),
    ],
)
def test_a_test_set_in_other_units_is_refused(project, trained, params, message):
    run = train(project(), transformed(*trained))
    params = f"{{folders: {{hr: data/hr}}, scale: 2{params}}}"
    test = f"dataset.test={{_target: ImageFolders, params: {params}}}"
    with pytest.raises(UserError, match=message):
        evaluate_run(run.folder, [test])


def as_floats():
    for path in [path for f in ("train", "hr", "lr") for path in list_images(f"data/{f}")]:
        write_image(path.with_suffix(".tif"), read_image(path).pixels / 255)
        path.unlink()


def as_16_bit():
    rewrite(lambda pixels: (pixels.int() * 30).to(torch.uint16), "train", "hr", "lr")


def ranged(data_range):
    return f"{{_target: PSNR, params: {{data_range: {data_range}}}}}"


COPY = "{_target: CopyFields, params: {mapping: {hr: h2}}}"
TWO_TARGETS = (
    "validation_metrics={_target: LossCombiner, params: {losses: ["
    f"{{_target: PSNR, {IO}}}, {{_target: L1, {IO.replace('hr', 'h2')}}}, "
    "{_target: TotalVariation, io: {inputs: {x: sr}}}]}}"
)


@pytest.mark.parametrize(
    ("files", "steps", "nodes", "message"),
    [
        (None, [], [ranged(255)], "divided by 255 first"),
        (None, [STANDARDIZE], [ranged(255)], "end up 2 apart"),
        (as_16_bit, [], [ranged(10000)], "divided by 65535 first"),
        (None, [STANDARDIZE], [ranged(2), "{_target: SAM}"], "SAM scores 'hr' in the units"),
        (as_floats, [TIMES.format(2), STANDARDIZE], ["{_target: PSNR}"], "with one Standardize"),
    ],
)
def test_units_that_would_give_a_wrong_score_are_refused(project, files, steps, nodes, message):
    if files:
        files()
    with pytest.raises(UserError, match=message):
        check(project(), [*transformed(*steps), validated(*nodes)])


def test_l1_may_stand_beside_a_range_under_a_plain_factor(project):
    check(project(), [*transformed(TIMES.format(255)), validated(ranged(255), "{_target: L1}")])


def test_a_prediction_with_two_targets_is_converted_once(project):
    with pytest.raises(UserError, match="in different units"):
        check(project(), [*transformed(COPY, STANDARDIZE), TWO_TARGETS])
    every = STANDARDIZE.replace("{image: hr}", "{image: hr}, {image: h2}")
    run = train(project(), [*transformed(COPY, every), TWO_TARGETS, TEST])
    (tested,) = evaluate_run(run.folder)
    assert tested.results["model"].summary["PSNR"] == pytest.approx(saved_psnr(run), abs=2e-3)


def test_a_factor_says_what_white_is_in_16_bit_files(project):
    as_16_bit()
    run = train(project(), [*transformed(TIMES.format(6.5535)), validated("{_target: PSNR}"), TEST])
    (tested,) = evaluate_run(run.folder)
    expected = saved_psnr(run, 10000)
    assert tested.results["model"].summary["PSNR"] == pytest.approx(expected, abs=2e-3)
    assert "White is 10000 " in tested.protocol["description"]


def test_a_caption_says_that_scores_are_in_normalised_units(project):
    run = train(project(), [*transformed(STANDARDIZE), validated(ranged(2)), TEST])
    assert "normalised units" in evaluate_run(run.folder)[0].protocol["description"]


def test_a_result_that_is_compared_with_nothing_is_scored_as_saved(project):
    rewrite(lambda pixels: (pixels > 127).to(torch.uint8) * 255, "hr", "lr")
    alone = "validation_metrics={_target: TotalVariation, io: {inputs: {x: sr}}}"
    run = train(project(), [alone, TEST])
    predict(run.folder, "data/lr", "saved")
    saved = score("saved", "data/hr", metrics=[metrics.TotalVariation()]).results["saved"]
    assert evaluate_run(run.folder)[0].results["model"].summary == pytest.approx(
        saved.summary, rel=1e-4
    )


def test_metrics_without_a_range_are_scored_in_the_units_of_the_files(project):
    nodes = ["{_target: L1}", "{_target: SAM}", "{_target: ERGAS, params: {scale: 2}}"]
    run = train(project(), [*transformed(STANDARDIZE), validated(*nodes), TEST])
    predict(run.folder, "data/lr", "saved")
    own = [metrics.L1(), metrics.SAM(), metrics.ERGAS(scale=2)]
    saved = score("saved", "data/hr", metrics=own).results["saved"].summary
    assert evaluate_run(run.folder)[0].results["model"].summary == pytest.approx(saved, rel=1e-3)
    validation = {name: run.summary["best_losses"]["raw"][name] for name in saved}
    assert validation == pytest.approx(saved, rel=0.1)


def test_float_files_that_are_taken_to_plus_and_minus_one_lose_no_decibels(project):
    as_floats()
    centred = STANDARDIZE.replace("[0.4, 0.5, 0.6]", "0.5")
    run = train(project(), [*transformed(centred), validated("{_target: PSNR}")])
    predict(run.folder, "data/lr", "saved")
    errors = [
        (read_image(f"saved/{n}.tif").pixels - read_image(f"data/hr/{n}.tif").pixels).double()
        for n in "abc"
    ]
    expected = np.mean([-10 * math.log10(error.square().mean()) for error in errors])
    assert run.summary["best_losses"]["raw"]["PSNR"] == pytest.approx(expected, abs=0.01)


AS_THEN = "training.batched_transforms=false"


def as_edition_1(run):
    saved = run.folder / "config.yaml"
    saved.write_text(saved.read_text().replace("edition: 3", "edition: 1"))


def test_a_run_of_the_release_keeps_the_factor_that_says_what_white_is(project):
    as_16_bit()
    overrides = [*transformed(TIMES.format(6.5535)), validated("{_target: PSNR}"), TEST]
    as_edition_1(train(project(), [*overrides, AS_THEN]))
    run = train(project(), [*overrides, "training.epochs=3"])
    expected = saved_psnr(run, 10000)
    assert run.summary["best_losses"]["raw"]["PSNR"] == pytest.approx(expected, abs=0.2)
    (tested,) = evaluate_run(run.folder)
    assert tested.results["model"].summary["PSNR"] == pytest.approx(expected, abs=2e-3)


def test_a_run_of_the_release_with_metrics_in_two_units_still_works(project, monkeypatch, caplog):
    def as_released(experiment):
        experiment.trainer.validation_criterion.losses[1].data_range = 1

    overrides = [*transformed(STANDARDIZE), validated(ranged(5), "{_target: SSIM}"), TEST]
    with monkeypatch.context() as then:
        then.setattr("srforge.experiment.checks.check._validate_in_file_units", as_released)
        run = train(project(), [*overrides, AS_THEN])
    with pytest.raises(UserError, match="cannot have both"):
        evaluate_run(run.folder)
    as_edition_1(run)
    (tested,) = evaluate_run(run.folder)
    for name, value in tested.results["model"].summary.items():
        assert value == pytest.approx(run.summary["best_losses"]["raw"][name], rel=1e-4)
    assert "normalised units" in tested.protocol["description"]
    with pytest.raises(UserError, match="divided by 255 first"):
        evaluate_run(run.folder, [validated(ranged(255))])

    caplog.clear()
    assert train(project(), [*overrides, "training.epochs=3"]).epochs_trained == 1
    assert "cannot have both" in caplog.text


def test_a_run_of_the_release_with_a_feature_loss_on_standardised_targets_resumes(
    project,
    monkeypatch,
    backbones,  # noqa: F811
):
    params = f"{{weights: {backbones['vgg19']}, layers: [conv1_2]}}"
    loss = f"loss={{_target: VGGFeatureLoss, params: {params}, {IO}}}"
    overrides = [*transformed(STANDARDIZE), loss, validated("{_target: L1}")]
    with pytest.raises(UserError, match=r"takes float images in \[0, 1\]"):
        check(project(), overrides)
    with monkeypatch.context() as then:
        then.setattr(metrics.VGGFeatureLoss, "_checks_range", False)
        run = train(project(), [*overrides, AS_THEN])
    as_edition_1(run)
    assert train(project(), [*overrides, "training.epochs=3"]).epochs_trained == 1
