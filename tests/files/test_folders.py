import pytest

from srforge.errors import BadFileError
from srforge.files import list_images


def test_images_are_listed_in_natural_order(tmp_path):
    folder = tmp_path / "Données [x4]"
    (folder / "inner.png").mkdir(parents=True)
    images = ["0.png", "01.png", "1.png", "2.PNG", "10.png", "a 2.Tif", "A 10.jpeg", "é².npy"]
    for name in [*reversed(images), ".hidden.png", "._1.png", "Thumbs.db", "notes.txt", "png"]:
        (folder / name).touch()
    assert list_images(str(folder)) == [folder / name for name in images]


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(BadFileError, match="nowhere"):
        list_images(tmp_path / "nowhere")
    with pytest.raises(BadFileError, match="holds no images"):
        list_images(tmp_path)
