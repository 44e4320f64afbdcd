"""Only pictures are cut, flipped or tiled, by every way that there is to do so."""

from contextlib import nullcontext

import pytest
import torch

from srforge.data import Entry
from srforge.dataset import Dataset, ImageFolders, PatchedDataset, TrainingBatches
from srforge.errors import UserError
from srforge.files import write_image
from srforge.inference import Predictor
from srforge.models import as_model
from srforge.transform import DataTransform, RandomCrop, RandomFlipRotate, RenameFields, Resize


class Own(Dataset):
    def __init__(self, samples, transforms=None):
        super().__init__(transforms)
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def load(self, index):
        return self.samples[index]


class Fixed(Own):
    random = False


def first_batch(dataset, **options):
    return next(iter(TrainingBatches(dataset, 8, steps_per_epoch=1, **options)))


def repeated(transform, sample):
    torch.manual_seed(0)
    return Entry.collate([transform(sample) for _ in range(8)])


WAYS = {
    "gathered patch": lambda sample: first_batch([sample], patch_size=16),
    "single patch": lambda sample: first_batch(Own([sample]), patch_size=16),
    "gathered flip": lambda sample: first_batch([sample], augment=True),
    "single flip": lambda sample: first_batch(Own([sample]), augment=True),
    "RandomCrop": lambda sample: repeated(RandomCrop(16), sample),
    "RandomFlipRotate": lambda sample: repeated(RandomFlipRotate(), sample),
    "of a batch": lambda sample: RandomCrop(16)(Entry.collate([sample | {"name": "a"}] * 8)),
    "in a dataset": lambda s: first_batch(Fixed([s], [RandomCrop(16), RandomFlipRotate()])),
    "tiles": lambda sample: Entry.collate(list(PatchedDataset([sample], {"hr": 16}))),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def pair(small="lr", height=32, width=32):
    lr = torch.arange(height * width / 4).view(1, height // 2, width // 2)
    return {"hr": enlarged(lr), small: lr}


def enlarged(image):
    return image.repeat_interleave(2, -1).repeat_interleave(2, -2)


def matrix(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def orientations(image):
    return [each.rot90(k, (-2, -1)) for each in (image, image.flip(-1)) for k in range(4)]


def is_whole(moved, kernel):
    return any(torch.equal(moved, each) for each in orientations(kernel))


@every_way
def test_kernels_stay_whole_while_pictures_move(way):
    kernels = {"kernel": matrix(1, 16, 16), "blurPSF": matrix(3, 32, 32), "kernel2": matrix(21, 21)}
    codes = {"code": matrix(5), "kernel_code": matrix(1, 10)}
    sample = pair() | kernels | codes | {"kernel_map": pair()["lr"]}
    batch = way(sample)
    assert all(is_whole(k, sample[name]) for name in kernels for k in batch[name])
    assert all(torch.equal(k, sample[name]) for name in codes for k in batch[name])
    assert torch.equal(batch.hr, enlarged(batch.lr)) and torch.equal(batch.kernel_map, batch.lr)
    assert not all(torch.equal(each, sample["lr"]) for each in batch.lr)


@every_way
@pytest.mark.parametrize("shape", [(5, 5), (3, 5), (1, 5)])
def test_a_kernel_still_makes_its_pair(way, shape):
    def blurred(image, kernel):
        return torch.nn.functional.conv2d(image, kernel[None], padding="same")

    hr, kernel = matrix(1, 32, 32), matrix(1, *shape)
    for each in way({"hr": hr, "lr": blurred(hr, kernel), "kernel": kernel}).unbatch():
        inside = (..., slice(2, -2), slice(2, -2))
        torch.testing.assert_close(blurred(each.hr, each.kernel)[inside], each.lr[inside])


@every_way
def test_nested_kernels_and_those_of_frames_are_never_cut(way):
    nested, frames = matrix(1, 16, 16), matrix(1, 2, 16, 16)
    batch = way(pair() | {"meta": {"kernel": nested}, "gt_kernels": frames})
    assert all(is_whole(each, nested) for each in batch.meta["kernel"])
    assert all(is_whole(each, frames) for each in batch.gt_kernels)


@every_way
@pytest.mark.parametrize(("large", "small"), [(50, 25), (51, 25), (35, 8)])
def test_every_way_drops_the_pixels_that_a_reduction_left_over(way, large, small):
    lr, ratio = matrix(1, small, small), large // small
    hr = torch.nn.functional.pad(lr.kron(torch.ones(ratio, ratio)), (0, large % ratio) * 2)
    batch = way({"hr": hr, "lr": lr})
    assert torch.equal(batch.hr, batch.lr.kron(torch.ones(ratio, ratio)))


@pytest.mark.parametrize(
    ("sides", "size", "refusal"),
    [
        ((64, 21), 24, None),
        ((64, 21), 63, None),
        ((30, 20), 6, None),
        ((64, 21), 64, "multiple of 3, like 63"),
        ((64, 21), 66, "a is 63×63, too small.* to 63 or less"),
        ((100, 49), 100, "do not line up"),
    ],
)
def test_all_crops_take_and_refuse_the_same_sizes(sides, size, refusal):
    sample = Entry("a", hr=matrix(1, sides[0], sides[0]), lr=matrix(1, sides[1], sides[1]))
    small = 1 / 3 if sides[0] == 64 else sides[1] / sides[0]
    for cut in (
        lambda: first_batch([sample], patch_size=size),
        lambda: first_batch(Own([sample]), patch_size=size),
        lambda: RandomCrop(size)(sample),
        lambda: PatchedDataset([sample], {"hr": size})[0],
    ):
        with pytest.raises(UserError, match=refusal) if refusal else nullcontext():
            assert [cut()[f].shape[-1] for f in ("hr", "lr")] == [size, round(size * small)]


@every_way
@pytest.mark.parametrize(
    "field",
    [
        {"k_gt": torch.full((1, 16, 16), 1 / 256)},
        {"meta": {"k": torch.full((1, 16, 16), 1 / 256)}},
        {"k": torch.full((1, 2, 16, 16), 1 / 256)},
        {"filter": torch.full((1, 32, 32), 1 / 1024)},
        {"lr_transform": torch.eye(4)},
    ],
)
def test_a_matrix_is_refused_though_its_name_or_size_would_pass(way, field):
    with pytest.raises(UserError, match=f"'{next(iter(field))}.*image_fields"):
        way(pair() | field)


@every_way
def test_a_dark_image_and_a_mask_of_one_pixel_are_no_kernels(way):
    dot = (torch.arange(256) == 9).float().view(1, 16, 16)
    way(pair() | {"lr": torch.full((1, 16, 16), 1 / 256), "lr_mask": dot})


@every_way
@pytest.mark.parametrize("shape", [(1, 16, 16), (16, 16), (3, 8, 8), (1, 21, 21), (2, 3)])
def test_what_may_be_either_is_refused_with_the_line_to_add(way, shape):
    with pytest.raises(UserError, match=r"'k'.* has shape .*image_fields = \['k'\].*k_kernel"):
        way(pair() | {"k": matrix(*shape)})


@every_way
@pytest.mark.parametrize(
    "sample", [pair("LQ"), pair("k_image"), pair("k", 32, 48), pair("k", 160, 160)]
)
def test_a_picture_that_shows_it_by_name_or_size_needs_no_declaration(way, sample):
    if way is WAYS["RandomFlipRotate"]:  # Turned, oblong samples would not share a batch.
        way = RandomFlipRotate()
    batch = way(sample)
    assert torch.equal(batch.hr, enlarged(batch[list(sample)[1]]))


@pytest.mark.parametrize("kind", [Own, Fixed])
def test_a_declaration_reaches_every_way_of_cutting_through_views(kind):
    class Declared(kind):
        image_fields = ("k",)

    samples, steps = [pair("k")], [RandomCrop(16), RandomFlipRotate()]
    for batch in (
        first_batch(Declared(samples).take(1), patch_size=16),
        first_batch(Declared(samples, steps), patch_size=8),
        first_batch(PatchedDataset(Declared(samples), {"hr": 16}, steps), augment=True),
        first_batch(kind(samples, steps), patch_size=8, image_fields=["k"]),
        Entry.collate([Declared(samples, steps)[0]]),
    ):
        assert torch.equal(batch.hr, enlarged(batch.k))


def test_image_files_and_what_built_in_steps_make_of_them_are_pictures(tmp_path):
    for field, image in pair("dem").items():
        write_image(tmp_path / field / "a.npy", image / 256)
    halve = Resize(0.5).set_io({"inputs": {"image": "height"}, "outputs": "quarter"})
    steps = [RenameFields({"dem": "height"}), halve, RandomFlipRotate()]
    folders = {field: tmp_path / field for field in ("hr", "dem")}
    batch = first_batch(ImageFolders(folders, transforms=steps), patch_size=16)
    assert torch.equal(batch.hr, enlarged(batch.height)) and batch.quarter.shape[-1] == 4


def test_kernels_in_files(tmp_path):
    kernel = matrix(1, 16, 16) / matrix(1, 16, 16).sum()
    write_image(tmp_path / "hr" / "a.npy", matrix(1, 32, 32))
    write_image(tmp_path / "float" / "a.npy", kernel)
    write_image(tmp_path / "bytes" / "a.png", torch.full((1, 5, 7), 51, dtype=torch.uint8))
    folders = {"hr": tmp_path / "hr", "kernel": tmp_path / "float", "psf": tmp_path / "bytes"}
    batch = first_batch(ImageFolders(folders, scale=2), patch_size=16)
    assert is_whole(batch.kernel[0], kernel)
    assert torch.equal(batch.psf[0], torch.full((1, 5, 7), 0.2))
    with pytest.raises(UserError, match="k_kernel"):
        first_batch(ImageFolders({"hr": tmp_path / "hr", "k": tmp_path / "float"}), patch_size=16)


@pytest.mark.parametrize("reach", [None, 0])
def test_a_kernel_that_a_transform_makes(reach):
    class Degrade(DataTransform):
        def transform(self, image):
            return image[..., ::2, ::2], matrix(1, 8, 8)

    def degraded(name):
        step = Degrade().set_io({"inputs": {"image": "hr"}, "outputs": ["lr", name]})
        step.reach = reach
        return first_batch(Fixed([{"hr": matrix(1, 32, 32)}], step), patch_size=16)

    assert is_whole(degraded("kernel").kernel[0], matrix(1, 8, 8))
    with pytest.raises(UserError, match="k_kernel"):
        degraded("k")


@every_way
def test_images_in_a_list_are_never_left_behind(way):
    if way is WAYS["of a batch"]:
        pytest.skip("A batch lists whatever is no tensor.")
    with pytest.raises(UserError, match="list of images"):
        way(pair() | {"frames": [matrix(1, 16, 16)]})


def test_every_tile_of_a_prediction_gets_the_whole_kernel():
    class Weighted(torch.nn.Module):
        def forward(self, image, kernel):
            return image * kernel.sum()

    entry = Entry(name=["a"], image=matrix(1, 1, 128, 128), kernel=matrix(1, 1, 16, 16))
    found = Predictor(as_model(Weighted()), device="cpu", tile=16)(entry)
    torch.testing.assert_close(found, entry.image * entry.kernel.sum())


def test_a_mask_and_a_listed_kernel_are_flipped_with_the_listed_fields():
    image = matrix(1, 8, 8)
    sample = {"hr": image, "hr_mask": image > 0.5, "kernel": image}
    batch = repeated(RandomFlipRotate(fields=["hr", "kernel"]), sample)
    assert torch.equal(batch.hr_mask, batch.hr > 0.5) and torch.equal(batch.kernel, batch.hr)
