"""Pairs are compared by footprint, and scenes are split by region."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from rasterio import Affine

from srforge import experiment, files
from srforge.dataset import ImageFolders, LazyDataset, TrainingBatches
from srforge.errors import UserError
from srforge.evaluation import score
from srforge.inference import Predictor, predict
from srforge.metrics import L1
from srforge.models import Model
from tests.satellite.rasters import config, error, grid, physical, raster

GROUND = np.arange(100 * 100, dtype="float32").reshape(1, 100, 100) / 10000
COARSE = GROUND.reshape(1, 50, 2, 50, 2).mean((2, 4))
PAIRS = {"folders": {"lr": "lr", "hr": "hr"}}


class Difference(Model):
    def forward(self, lr, hr):
        return hr - lr.repeat_interleave(2, -1).repeat_interleave(2, -2)


def both():
    model = Difference().set_io({"inputs": {"lr": "lr", "hr": "hr"}, "outputs": "sr"})
    return Predictor(model, tile=8, device="cpu")


def test_a_pair_on_one_grid_is_cut_to_its_overlap_in_every_command():
    raster("lr/a.tif", COARSE[:, :32, :32], grid(20))
    raster("hr/a.tif", GROUND[:, 4:68, 15:79], grid(10, east=150, south=40))
    entry = ImageFolders(**PAIRS, scale=2)[0]
    assert np.array_equal(entry.hr, GROUND[:, 4:64, 16:64])
    assert np.array_equal(entry.lr, COARSE[:, 2:32, 8:32])

    run = experiment.train(config(PAIRS)).folder
    assert experiment.evaluate_run(run)[0].results["bicubic"].summary["L1"] < 3e-4
    experiment.predict(run, "lr", "out")
    scored = score("out", "hr", lr="lr", metrics=[L1()])
    assert all(result.summary["L1"] < 3e-4 for result in scored.results.values())
    assert "overlap" in scored.protocol["description"]

    with rasterio.open(*predict(both(), ".", "difference")) as result:
        assert (result.transform, result.shape) == (grid(10, 160, 40), (60, 48))
        assert np.abs(result.read()).max() == pytest.approx(0.00505, abs=1e-6)


@pytest.mark.parametrize(
    ("place", "said"),
    [
        ({"transform": grid(10, east=5000)}, r"do not overlap.* 5 km apart"),
        ({"transform": grid(10, east=5)}, r"part of a pixel.* 5 m apart.*gdalwarp"),
        ({"crs": "EPSG:32634"}, r"EPSG:3263\d and EPSG:3263\d.* 538\.\d+ km apart.*gdalwarp"),
        ({"transform": Affine(10, 0, 500_000, 0, 10, 4_000_000 - 320)}, "flipped"),
        ({"transform": grid() @ Affine.rotation(5)}, "turned"),
        ({"transform": grid(9.3)}, "no simple ratio"),
    ],
)
def test_any_other_pair_is_refused_in_every_command(srforge, place, said):
    (
        raster("lr/a.tif", COARSE[:, :16, :16], grid(20)),
        raster("hr/a.tif", GROUND[:, :32, :32], **place),
    )
    raster("x/a.tif", GROUND[:, :32, :32])
    for command in experiment.check, experiment.train:
        with pytest.raises(UserError, match=said):
            command(config(PAIRS))
    with pytest.raises(UserError, match=said):
        error("x", "hr")
    with pytest.raises(UserError, match=said):
        predict(both(), ".", "out")
    assert len(ImageFolders(**PAIRS, aligned=False).problems()) == 0


@pytest.mark.parametrize(
    "turn", [Affine.rotation(30), Affine.scale(1, -1), Affine.scale(1 + 1e-7), Affine.scale(1, 1.5)]
)
def test_grids_that_are_turned_alike_are_cut_like_any_other(turn):
    raster("x.tif", GROUND[:, :40, :40], grid() @ turn)
    raster("y.tif", GROUND[:, 7:47, 3:43], grid() @ turn @ Affine.translation(3, 7))
    assert error("x.tif", "y.tif") == 0


def test_pixels_as_points_are_placed_as_gdal_places_them():
    point = {"tags": {"AREA_OR_POINT": "Point"}}
    raster("lr/a.tif", COARSE, grid(20), **point), raster("hr/a.tif", GROUND)
    assert ImageFolders(**PAIRS)[0].hr.shape == (1, 100, 100)
    with rasterio.open(*experiment.predict("bicubic", "lr", "out", scale=2)) as result:
        assert (result.transform, result.tags()["AREA_OR_POINT"]) == (grid(10), "Point")
    # These two have the same tie point, the centre of their first pixels.
    raster("hr/a.tif", GROUND, grid(10, 5, 5), **point)
    assert "part of a pixel" in str(*ImageFolders(**PAIRS).problems())


def test_world_files_place_a_pair_and_a_mask_follows_its_target():
    pixels = torch.from_numpy(GROUND * 10000).to(torch.uint16)
    for name, left in {"x": 0, "y": 5}.items():
        files.write_image(f"{name}/a.png", pixels[:, :30, left : left + 30])
        Path(f"{name}/a.pgw").write_text(f"10\n0\n0\n-10\n{10 * left}\n0\n")
    files.write_image("mask/a.png", torch.ones(30, 30, dtype=torch.bool))
    assert error("x", "y") == error("x", "y", mask="mask") == 0
    problems = ImageFolders({"x": "x", "y": "y", "mask": "mask"}).problems()
    assert "no coordinates by which to cut" in str(*problems)


def test_frames_may_lie_part_of_a_pixel_off():
    for frame, east in enumerate([0, 7, -4]):
        raster(f"in/s/LR{frame}.tif", COARSE, grid(20, east))
    raster("in/s/HR.tif", GROUND)
    assert LazyDataset("in", {"lrs": "LR*", "hr": "HR"})[0].lrs.shape == (1, 3, 50, 50)
    raster("in/s/LR2.tif", COARSE, grid(20, 5000))
    assert "5 km" in str(*LazyDataset("in", {"lrs": "LR*", "hr": "HR"}).problems())


@pytest.fixture
def scene(monkeypatch):
    """Each pixel holds its own position. No file may be decoded whole."""
    rows, columns = np.mgrid[:600, :720].astype("uint16")
    raster("hr/a.tif", np.stack([rows, columns]), tiled=True, compress="deflate")
    raster("lr/a.tif", np.stack([rows, columns])[:, 10::2, ::2], grid(20, south=100))
    raster("label/a.tif", (columns // 100).astype("uint8")[None], palette={1: (9, 9, 9)})
    monkeypatch.setenv("SRFORGE_MAX_PIXELS", str(2 * 200 * 200))
    folders = {"lr": "lr", "hr": "hr", "label": "label"}
    return {"folders": folders, "labels": ["label"], "max_value": 1, "gap": 50, "window": 200}


def test_regions_are_read_by_windows_and_keep_their_gap(scene):
    seen = []
    for region in [0, 0, 0.7, 1], [0.7, 0, 1, 1]:
        dataset, count = ImageFolders(**scene, region=region), np.zeros((600, 720), int)
        for entry in dataset:
            assert max(entry.hr.shape) <= 200
            assert torch.equal(entry.lr, entry.hr[:, ::2, ::2])
            assert torch.equal(entry.label[0], entry.hr[1].long() // 100)
            count[*entry.hr.long().numpy()] += 1
        columns = np.flatnonzero(count.any(0))
        assert (count[10:, columns] == 1).all() and not count[:10].any()
        assert len(set(dataset.names)) == len(dataset) > 1
        seen.append(columns)
    assert (seen[0][0], seen[1][-1]) == (0, 719)
    assert 50 < seen[1][0] - seen[0][-1] <= 50 + 2 * 24
    for batch in itertools.islice(TrainingBatches(dataset, 4, patch_size=32, steps_per_epoch=9), 9):
        assert batch.hr[:, 1].min() >= seen[1][0]


@pytest.mark.parametrize(("start", "warned"), [(0.7, False), (0.5, True)])
def test_only_regions_that_meet_are_called_a_leak(scene, caplog, start, warned):
    scene |= {"region": [0, 0, 0.7, 1], "max_value": 1000}
    run = experiment.train(config(scene, channels=2, validation={"region": [start, 0, 1, 1]}))
    assert ("flatter" in caplog.text) == warned
    assert experiment.evaluate_run(run.folder)
    assert physical(*experiment.predict(run.folder, "lr", "out"))[0].shape == (2, 590, 720)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"region": [0, 0, 500, 500]}, "shares of a scene"),
        ({"region": [0.5, 0, 0.52, 1]}, "Nothing is left"),
        ({}, "Give a region too"),
    ],
)
def test_a_region_that_cannot_be_cut_is_refused(scene, options, said):
    with pytest.raises(UserError, match=said):
        ImageFolders(**scene, **options)
