from pathlib import Path

import pytest
import torch

from srforge.errors import UserError
from srforge.evaluation import as_table, score, write_csv, write_report
from srforge.evaluation.description import described
from srforge.experiment import build_metrics
from srforge.files import to_stored, write_image
from srforge.metrics import (
    L1,
    PSNR,
    SSIM,
    TBE,
    CorrectedLoss,
    LossCombiner,
    LossScheduler,
    TotalVariation,
    metrics_in,
    protocol,
)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
def test_a_protocol_and_metrics_each_score_as_they_would_alone(tmp_path, monkeypatch, dtype):
    monkeypatch.chdir(tmp_path)
    target = to_stored(torch.rand(3, 25, 26), dtype)
    write_image("x/a.tif", to_stored(torch.rand(3, 24, 24), dtype))
    write_image("y/a.tif", target)
    write_image("cut/a.tif", target[:, :24, :24])
    alone = score("x", "y", protocol="sr-y", scale=4)
    expected = alone.results["x"].summary | score("x", "cut", metrics=[L1()]).results["x"].summary
    nested = build_metrics(["{_target: protocol, params: {name: sr-y, scale: 4}}", "L1"])
    for options in {"protocol": "sr-y", "scale": 4, "metrics": [L1()]}, {"metrics": nested}:
        both = score("x", "y", **options)
        assert both.results["x"].summary == expected
        assert list(both.metrics) == ["PSNR", "SSIM", "L1"]
        start = alone.protocol["description"] + " Outside the protocol: L1, with integers divided"
        assert both.protocol["description"].startswith(start)
        assert "Protocol sr-y:" in as_table(both)
    with pytest.raises(UserError, match="name: my_PSNR"):
        score("x", "y", protocol="rgb", metrics=[PSNR()])


def test_the_description_reaches_into_containers_and_wrappers():
    class Own(L1):
        def __init__(self, token, power=1):
            super().__init__()
            self.token, self.power = token, power

    wrapped = CorrectedLoss(SSIM(window_size=7, luma="matlab"), name="c")
    later = LossCombiner([LossCombiner([protocol("sr-y", 3)]), wrapped, Own("secret", 2)])
    text = described(LossScheduler({0: PSNR(crop_border=9), 1: later}).update(1))["description"]
    assert text == (
        f"{protocol('sr-y', 3).describe()['description']} Outside the protocol: "
        "c (CorrectedLoss, border 3, of SSIM (luma matlab, window_size 7)), Own (power 2)."
    )


def test_a_file_of_metrics_may_have_a_suffix_in_any_case(tmp_path):
    (tmp_path / "m.YAML").write_text("metrics: [{_target: L1}]")
    assert [m.name for m in metrics_in(build_metrics([str(tmp_path / "m.YAML")]))] == ["L1"]


@pytest.mark.parametrize("headers_tell", [True, False])
def test_all_bad_files_are_named_at_once(folders, headers_tell):
    folders("abcdef")
    bad = ["near/b.png", "hr/b.png", "far/d.png"]
    for path in map(Path, bad):
        content = path.read_bytes()
        path.write_bytes(content[:200] + bytes(50) + content[250:])
    if headers_tell:
        Path("near/e.png").write_text("no image")
        Path("far/f.png").write_bytes(Path("lr/f.png").read_bytes())
        bad += ["near/e.png", "far/f.png"]
    done = []
    with pytest.raises(UserError) as raised:
        score(["near", "far"], "hr", progress=lambda *count: done.append(count))
    assert [str(raised.value).count(str(Path(path))) for path in bad] == [1] * len(bad)
    assert len(done) == (not headers_tell)


def test_a_float_target_in_stored_units_is_refused_against_integers(tmp_path):
    image = torch.randint(256, (1, 12, 12), dtype=torch.uint8)
    write_image(x := tmp_path / "x.png", image)
    write_image(y := tmp_path / "y.tif", image.float())
    with pytest.raises(UserError, match=r"y\.tif holds floats far above 1"):
        score(x, y, metrics=[L1()])
    assert score(x, y, metrics=[L1()], max_value=1).results[str(x)].summary["L1"] == 0


@pytest.mark.parametrize("write", [write_csv, write_report])
def test_only_our_own_files_are_replaced(folders, write):
    folders("a")
    scored, theirs = score("near", "hr"), Path("norm.csv")
    theirs.write_text("theirs")
    with pytest.raises(UserError, match="overwrite=True"):
        write(scored, theirs)
    assert theirs.read_text() == "theirs"
    write(scored, theirs, overwrite=True)
    write(scored, theirs)
    Path("hr/a.png").rename("image.dat")
    for image in "near/a.png", "image.dat":
        with pytest.raises(UserError, match="is an image"):
            write(scored, image, overwrite=True)


def test_tables_print_the_decimals_that_a_metric_declares_whatever_its_name(folders):
    class Coarse(L1, decimals=1, unit="K"):
        pass

    folders("a")
    scored = score("near", "hr", metrics=[PSNR(name="fidelity"), L1(name="notPSNR"), Coarse()])
    first, second, third = scored.results["near"].summary.values()
    assert f"| {first:.3f} | {second:.4f} | {third:.1f} |" in as_table(scored, "markdown")
    assert scored.protocol["units"] == {"fidelity": "dB", "Coarse": "K"}


def test_metrics_that_need_no_target_score_each_method_as_it_is(tmp_path, monkeypatch):
    from skimage.measure import blur_effect

    monkeypatch.chdir(tmp_path)
    rgb = torch.randint(256, (3, 24, 30), dtype=torch.uint8)
    grey = rgb[:1, :20].repeat_interleave(2, -1)
    for folder, image in {"rgb": rgb, "grey": grey, "lr": rgb[:, :12, :15]}.items():
        for name in "a", "more/b":
            write_image(f"{folder}/{name}.png", image)
    scored = score(["grey", "rgb"], metrics=[TBE(), TotalVariation(True)])
    assert scored.names == ["a", "more/b"] and scored.view("a") is None
    weights = torch.tensor([0.298936, 0.587043, 0.114021])
    for method, plane in {"grey": grey[0], "rgb": rgb.permute(1, 2, 0).float() @ weights}.items():
        expected = blur_effect(plane.numpy() / 255)
        assert scored.summaries[method]["TBE"] == pytest.approx(expected, abs=1e-5)
    alone = TotalVariation(True)(x=rgb[None] / 255).mean_raw()["TotalVariation"]
    assert scored.summaries["rgb"]["TotalVariation"] == pytest.approx(alone.item(), abs=1e-6)
    assert score("rgb", metrics=[TBE()], lr="lr").ranking() == ["rgb", "bicubic"]
    for options in {}, {"metrics": [TBE(), PSNR()]}:
        with pytest.raises(ValueError, match=r"PSNR compares each image.*--target"):
            score("rgb", **options)
