from pathlib import Path

import pytest
import torch

from srforge import files
from srforge.cli import main
from srforge.errors import BadFileError
from srforge.experiment import export, predict
from srforge.files.overwrite import OverwriteError
from srforge.inference import Predictor
from srforge.inference import predict as predict_with
from tests.models.networks import bands, small_dsen2


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        saved(f"in/{name}.png")


def saved(path, channels=3, **options):
    files.write_image(path, torch.randint(256, (channels, 6, 8), dtype=torch.uint8), **options)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def enlarge(source="in", destination="out", scale=2, **options):
    return predict("bicubic", source, destination, scale=scale, **options)


def assert_refused(call, *names):
    before = contents()
    with pytest.raises(OverwriteError) as caught:
        call()
    assert [Path(line.strip()) for line in str(caught.value).splitlines()[1:-1]] == [
        Path(name) for name in names
    ]
    assert contents() == before


def test_the_command_keeps_originals_until_it_is_told(capsys):
    saved("out/b.png"), saved("out/c.png")
    before, command = contents(), ["predict", "bicubic", "in", "out", "--scale", "2"]
    assert main(command) == 2
    assert capsys.readouterr().err.endswith("--scale 2 --overwrite\n")
    assert contents() == before
    assert main([*command, "--overwrite"]) == 0
    assert files.probe("out/c.png").shape == (3, 12, 16)


def test_own_results_are_renewed_until_they_are_edited():
    enlarge()
    enlarge(scale=3)
    assert files.probe("out/c.png").shape == (3, 18, 24)
    saved("out/c.png")
    assert_refused(enlarge, "out/c.png")


def test_only_the_name_that_the_result_gets_counts():
    saved("in/d.jpg", quality=90), saved("in/e.tif", nodata=0)
    saved("out/a.jpg", quality=90), saved("out/b.tif"), saved("out/d.jpg", quality=90)
    saved("out/d.png"), saved("out/e.png")
    assert_refused(enlarge, "out/d.png")
    Path("out/d.png").unlink()
    before = contents()
    assert len(enlarge()) == 5
    assert before.items() <= contents().items()


@pytest.mark.parametrize("destination", ["out/a.png", "out"])
def test_a_single_result_keeps_a_foreign_file(destination):
    saved("out/a.png")
    assert_refused(lambda: enlarge("in/a.png", destination), "out/a.png")


def test_a_link_is_foreign_and_its_target_is_never_written():
    saved("original.png")
    before = Path("original.png").read_bytes()
    Path("out").mkdir()
    Path("out/b.png").symlink_to("../original.png")
    Path("out/c.png").symlink_to("nowhere.png")
    assert_refused(enlarge, "out/b.png", "out/c.png")
    enlarge(overwrite=True)
    assert Path("original.png").read_bytes() == before


def test_an_input_stops_the_job_at_once_even_with_overwrite():
    Path("out").mkdir()
    Path("in/c.png").rename("out/c.png")
    Path("in/c.png").symlink_to("../out/c.png")
    before = contents()
    with pytest.raises(BadFileError, match="is an input"):
        enlarge(overwrite=True)
    assert contents() == before


def test_a_file_that_appears_during_the_job_is_kept():
    def after_the_first(done, _):
        if done == 1:
            Path("out/c.png").write_text("mine")

    Path("out").mkdir()  # The job's writer may not have made it yet.
    with pytest.raises(OverwriteError):
        enlarge(progress=after_the_first)
    assert Path("out/c.png").read_text() == "mine"


def test_bands_are_checked_for_all_samples_first():
    for sample in "xy":
        for band, pixels in bands(2, 3).items():
            files.write_image(f"scenes/{sample}/{band}.tif", pixels[0])
    saved(f"out/y/{band}.tif"), saved("out/x/preview.tif")
    predictor = Predictor(small_dsen2(), device="cpu")
    assert_refused(lambda: predict_with(predictor, "scenes", "out"), f"out/y/{band}.tif")
    assert_refused(lambda: predict_with(predictor, "scenes/x", "out/y"), f"out/y/{band}.tif")


@pytest.mark.parametrize("ending", [".aux.xml", ".ovr", ".msk"])
def test_foreign_sidecars_are_not_deleted(ending):
    pytest.importorskip("rasterio")
    Path("in/c.pgw").write_text("10\n0\n0\n-10\n5\n5\n")
    assert enlarge()[-1] == Path("out/c.tif")
    Path(f"out/c.tif{ending}").write_text("mine")
    assert_refused(lambda: enlarge(scale=3), f"out/c.tif{ending}")
    enlarge(overwrite=True)
    assert not Path(f"out/c.tif{ending}").exists()


def test_export_keeps_a_foreign_file():
    pytest.importorskip("onnxruntime")
    Path("m.onnx").write_text("mine")
    assert_refused(lambda: export("bicubic", "m.onnx", scale=1), "m.onnx")
    assert main(["export", "bicubic", "m.onnx", "--scale", "1", "--overwrite"]) == 0
    export("bicubic", "m.onnx", scale=1)


def test_demo_and_init_keep_foreign_files():
    Path("comparison.png").write_text("mine")
    Path("sisr.yaml").write_text("mine")
    before = contents()
    assert main(["demo", "--out", "."]) == main(["init"]) == 2
    assert contents() == before
    assert main(["init", "--overwrite"]) == 0
    assert "model:" in Path("sisr.yaml").read_text()
