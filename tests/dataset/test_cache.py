import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from srforge.dataset import Dataset, ImageFolders
from srforge.errors import UserError
from srforge.transform import DataTransform, Divide, GaussianNoise

ON_X = {"inputs": {"image": "x"}}
LOADS = []


class Constant(Dataset):
    def __init__(self, value, *options):
        super().__init__(*options)
        self.value = value

    def __len__(self):
        return 1

    def load(self, index):
        LOADS.append(index)
        return {"x": self.value}


class FromText(Constant):
    def load(self, index):
        return {"x": (Path(self.value) / "x.txt").read_text()}


@pytest.fixture(autouse=True)
def _no_loads():
    LOADS.clear()


def divided(by, folder, value=100.0):
    return Constant(torch.tensor(value), Divide(by).set_io(ON_X), folder)


def test_a_cache_follows_the_transforms_and_the_options(tmp_path):
    assert [divided(by, tmp_path)[0].x for by in (10, 10, 100, 10)] == [10, 10, 1, 10]
    assert len(LOADS) == 2
    assert divided(10, tmp_path, value=50.0)[0].x == 5


def test_a_cache_follows_a_transforms_code_and_closure(tmp_path):
    def result(function):
        kind = type("Own", (DataTransform,), {"transform": function, "random": False})
        return Constant(torch.tensor(6), kind().set_io(ON_X), tmp_path)[0].x

    def adding(amount):
        return lambda self, image: image + amount

    assert result(lambda self, image: image + 2) == 8
    assert result(lambda self, image: image * 2) == 12
    assert [result(adding(amount)) for amount in (1, 3, 1)] == [7, 9, 7]
    assert len(LOADS) == 4


def test_a_cache_follows_the_source_files_and_how_they_are_read(png, tmp_path):
    def read(**options):
        data = ImageFolders({"x": tmp_path / "x"}, cache_dir=tmp_path / "cache", **options)
        return data[0].x.item()

    png("x/a.png", [[51]])
    assert [read(), read(), read(max_value=102)] == pytest.approx([0.2, 0.2, 0.5])
    assert len(list((tmp_path / "cache").iterdir())) == 2
    png("x/a.png", [[0]])
    assert read() == 0


def test_a_cache_follows_the_folder_that_an_attribute_names(tmp_path):
    for text in ("old", "old", "newer"):
        if text == "newer" or not (tmp_path / "x.txt").exists():
            (tmp_path / "x.txt").write_text(text)
        assert FromText(str(tmp_path), None, tmp_path / "cache")[0].x == text
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_random_transforms_run_after_the_cache(tmp_path):
    steps = [Divide(10).set_io(ON_X), GaussianNoise(0.01).set_io(ON_X), Divide(2).set_io(ON_X)]
    data = Constant(torch.full((1, 1, 1), 5.0), steps, tmp_path)
    values = [data[0].x.item() for _ in range(3)]
    assert len(set(values)) == 3 and values == pytest.approx([0.25] * 3, abs=0.03)
    assert len(LOADS) == 1


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_cut_off_entry_is_rebuilt(tmp_path, length):
    divided(10, tmp_path)[0]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:length])
    assert [divided(10, tmp_path)[0].x for _ in range(2)] == [10, 10]
    assert len(LOADS) == 2


def test_clearing_spares_other_files(tmp_path):
    own = {tmp_path / name for name in ("notes.txt", "sample-1.srcache", "w.safetensors")}
    for path in own:
        path.touch()
    data = divided(10, tmp_path)
    data[0]
    data.take(1).clear_cache()
    assert set(tmp_path.iterdir()) == own


def test_entries_come_back_unchanged_and_nothing_is_pickled(tmp_path):
    plain = {"a": [1, (2.5, None)], 3: Path("p"), "b": {"c": "é"}, "d": np.float32(2), "e": {}}
    image = torch.arange(6).view(2, 3).mT.to(torch.uint16)
    _, cached = (Constant(plain | {"t": image}, None, tmp_path)[0].x for _ in range(2))
    assert len(LOADS) == 1
    assert torch.equal(cached.pop("t"), image) and cached == plain
    with pytest.raises(UserError, match="cannot keep a range"):
        Constant(range(3), None, tmp_path)[0]


def test_another_process_finds_the_entry(png, tmp_path):
    png("x/a.png", (4, 4))
    script = (
        "from srforge.dataset import ImageFolders; from srforge.transform import Resize\n"
        f"step = Resize(0.5).set_io({ON_X})\n"
        f"ImageFolders({{'x': {str(tmp_path / 'x')!r}}}, transforms=step, "
        f"cache_dir={str(tmp_path / 'cache')!r})[0]"
    )
    exec(script, {})
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_cache_follows_the_constants_of_a_transforms_module(tmp_path):
    def result(gains=(1,), offset=0, power=1):
        module = {"__name__": "own", "DataTransform": DataTransform}
        exec(
            f"GAINS, OFFSET = {list(gains)}, {offset}\n"
            "class Own(DataTransform):\n"
            f"    random, powers = False, [{power}]\n"
            "    def transform(self, image):\n"
            "        return sum(image ** self.powers[0] * gain + OFFSET for gain in GAINS)\n",
            module,
        )
        return Constant(torch.tensor(6), module["Own"]().set_io(ON_X), tmp_path)[0].x

    assert [result(), result([2]), result(offset=1), result(power=2), result()] == [6, 12, 7, 36, 6]
    assert len(LOADS) == 4


def test_a_sample_does_not_depend_on_the_folder_that_its_field_is_named_after(
    png, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        png(f"x/{name}.png", (2, 2))
        ImageFolders({"x": "x"}, always_mask=["x"], cache_dir="cache")[0]
    assert len(list(Path("cache").iterdir())) == 1


STEP = """
from srforge.transform import DataTransform

class Step(DataTransform):
    random = False

    def transform(self, image):
        return image {}
"""


def test_a_cache_follows_the_source_that_runs_and_not_the_file_as_it_is_now(tmp_path):
    def imported(text):
        (tmp_path / "own.py").write_text(text)
        return runpy.run_path(str(tmp_path / "own.py"))["Step"]().set_io(ON_X)

    def result(step):
        return Constant(torch.tensor(6), step, tmp_path / "cache")[0].x

    assert result(imported(STEP.format("+ 1"))) == 7
    assert result(imported("UNUSED = 1\n" + STEP.format("+ 1"))) == 7 and len(LOADS) == 1
    old, new = imported(STEP.format("+ 20")), imported(STEP.format("* 100"))
    assert [result(old), result(new)] == [26, 600]


def test_a_cache_tells_two_lambdas_on_one_line_apart(tmp_path):
    steps = [lambda entry: {"x": entry.x + 1}, lambda entry: {"x": entry.x - 1}]
    for step in steps:
        step.random = False
    assert [Constant(torch.tensor(6), step, tmp_path)[0].x for step in steps] == [7, 5]
