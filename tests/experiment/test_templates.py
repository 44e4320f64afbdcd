from pathlib import Path

import pytest

from srforge.errors import UserError
from srforge.experiment import TEMPLATES, check, init, load_model, train
from srforge.files import read_image
from srforge.inference import Predictor, predict

# What to predict from, below the validation folder, and the shape of a result.
PREDICTIONS = {
    "sisr": ("synthetic_00.png", (3, 192, 192)),
    "multiframe": ("synthetic_00", (1, 96, 96)),
    "multispectral": ("synthetic_00", (1, 96, 96)),
    "change": ("", (1, 64, 64)),
    "segmentation": ("images", (3, 64, 64)),
    "uncertainty": ("synthetic_00.png", (3, 192, 192)),
    "gan": ("synthetic_00.png", (3, 192, 192)),
    "realworld": ("synthetic_00.png", (3, 384, 384)),
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_trains_and_its_model_file_predicts(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = init(template)
    text = config.read_text()
    assert len(text.splitlines()) <= 36
    assert "CHANGE" in text
    assert "synthetic" in Path("synthetic_data", template, "README.txt").read_text()

    run = train(
        config, ["training.epochs=2", "training.steps_per_epoch=1", "training.batch_size=2"]
    )
    loaded = load_model(run.folder)
    predictor = Predictor(
        loaded.model,
        loaded.specs,
        transforms=loaded.transforms,
        postprocessing=loaded.postprocessing,
        inputs=loaded.description["inputs"],
        output=loaded.output,
        target=loaded.description["target"],
    )
    source, shape = PREDICTIONS[template]
    written = predict(predictor, Path("synthetic_data", template, "validation", source), "out")
    assert read_image(written[0]).pixels.shape == shape


def test_init_works_from_either_folder_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = init("change", "my ${work} #1: été")
    monkeypatch.chdir(config.parent)
    assert check(config.name).samples == {"training": 16, "validation": 4}
    Path(config.name).write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        init("change")
    assert Path(config.name).read_text() == "mine"
    with pytest.raises(UserError, match="Did you mean 'sisr'"):
        init("sirs")
