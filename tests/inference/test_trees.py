"""A tree of folders is mirrored, a bad file costs only itself, and nothing is done twice."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from srforge import models
from srforge.cli import main
from srforge.inference import Predictor, UnfinishedError, predict


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*names, colour="red", mode="RGB"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (8, 6), colour).save(name)


def run(model=None, source="in", destination="out", **options):
    predictor = Predictor(model or models.Bicubic(2), device="cpu")
    return predict(predictor, source, destination, **options)


def stamps(folder="out"):
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_ino for path in found}


def test_a_tree_is_mirrored_without_its_own_results():
    save("in/a.png", "in/2020/a.jpg", "in/2020/may.1/deep/b.png", "in/.thumbnails/a.png")
    Path("in/empty").mkdir()
    Path("in/2020/loop").symlink_to(Path("in").resolve())
    for _ in range(2):
        run(destination="in/large")
        assert set(stamps("in/large")) == {"a.png", "2020/a.png", "2020/may.1/deep/b.png"}


def test_pairs_are_found_in_subfolders():
    save("in/before/x/1.png", "in/after/x/1.png", "in/before/y/1.png", "in/after/y/1.png")
    run(models.ChangeUNet(features=2))
    assert set(stamps()) == {"x/1.png", "y/1.png"}


def test_bad_files_cost_only_themselves(capsys):
    save("in/a.png", "in/b.gif", "in/c.png", "in/d.jpg", "in/d.png", "in/sub/z.png")
    Path("in/c.png").write_bytes(Path("in/c.png").read_bytes()[:-30])
    command = ["predict", "bicubic", "in", "out", "--scale", "2"]
    assert main(command) == 2
    message, first = capsys.readouterr().err, stamps()
    assert set(first) == {"a.png", "d.png", "sub/z.png"}
    assert "3 of 6 have no result" in message
    assert all(name in message for name in ("b.gif", "c.png", "d.jpg and in/d.png"))

    save("in/b.png", "in/c.png")
    Path("in/d.jpg").rename("in/e.jpg")
    assert main(command) == 0
    assert "Wrote 3 file(s); 3 were already done" in capsys.readouterr().out
    assert first.items() <= stamps().items()


def test_a_result_that_its_format_or_name_cannot_hold():
    save("in/a.png", f"in/{'n' * 251}.png")
    save("in/clear.png", mode="RGBA")
    with pytest.raises(UnfinishedError) as caught:
        run(format="jpeg")
    assert caught.value.results == [Path("out/a.jpeg")]
    assert set(caught.value.failures) == {"clear", "n" * 251}


@pytest.mark.parametrize("change", ["nothing", "input", "deleted", "weights", "quality", "forced"])
def test_a_second_call_does_what_has_changed(change):
    torch.manual_seed(0)
    model, options = models.Compact(2, features=2, depth=0), {"format": "jpg"}
    save("in/a.png", "in/b.png")
    first = run(model, **options)
    if change == "input":
        save("in/a.png", colour="blue")
    elif change == "deleted":
        first[0].unlink()
    elif change == "weights":
        model.detail.bias.data += 0.1
    options |= {"quality": {"quality": 50}, "forced": {"overwrite": True}}.get(change, {})
    second = run(model, **options)
    assert second == first
    assert second.kept == {"nothing": 2, "input": 1, "deleted": 1}.get(change, 0)


def test_results_that_another_model_has_replaced_are_made_again():
    save("in/a.png")
    for scale in 2, 3, 2:
        (path,) = run(models.Bicubic(scale))
        assert Image.open(path).width == 8 * scale


def test_only_hidden_folders_and_those_of_archives_are_passed_over():
    save("in/__best/a.png", "in/__MACOSX/a.png", "in/.thumbnails/a.png")
    assert run() == [Path("out/__best/a.png")]
