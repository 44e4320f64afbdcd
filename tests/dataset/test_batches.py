import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from srforge.data import named_tensors
from srforge.dataset import Dataset, EvaluationBatches, ImageFolders, TrainingBatches
from srforge.errors import UserError
from srforge.transform import GaussianBlur, GaussianNoise, JpegCompression, RandomCrop, Resize
from srforge.transform.base import EntryTransform


def enlarged(image, ratio):
    return image.repeat_interleave(ratio, -2).repeat_interleave(ratio, -1)


def scene(number, height, width):
    """Fields at four resolutions, in all of which a cell holds its own number."""
    cells = 1000 * number + torch.arange(height * width).view(1, height, width)
    return {
        "name": f"scene{number}",
        "hr": enlarged(cells, 6).float().repeat(3, 1, 1),
        "label": enlarged(cells, 6)[0],
        "mask": enlarged(cells % 3 == 0, 6),
        "frames": enlarged(cells, 2).expand(2, 4, -1, -1).to(torch.uint16),
        "bands": {"coarse": cells.double(), "fine": enlarged(cells, 3).half()},
        "alphas": torch.full((4,), number),
    }


class Opaque:
    """Promises nothing, so its samples are cut one by one."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Noise(Opaque):
    def __getitem__(self, index):
        return {"x": torch.tensor([torch.rand(()), np.random.rand(), random.random()])}


class Counted(Dataset):
    def __init__(self, random, **options):
        super().__init__(**options)
        self.random, self.loads = random, []

    def __len__(self):
        return 3

    def load(self, index):
        self.loads.append(index)
        return {"hr": torch.ones(1, 8, 8)}


def assert_same(first, second):
    for a, b in zip(first, second, strict=True):
        assert a.name == b.name
        tensors = (dict(named_tensors(entry)) for entry in (a, b))
        torch.testing.assert_close(*tensors, rtol=0, atol=0, check_device=False)


def epoch(batches, number):
    batches.set_epoch(number)
    return list(batches)


@pytest.mark.parametrize("wrap", [list, Opaque])
def test_every_field_stays_aligned(wrap, device):
    scenes = wrap([scene(0, 5, 7), scene(1, 9, 4)])
    for batch in TrainingBatches(scenes, 8, steps_per_epoch=3, patch_size=18, device=device):
        cells = batch.bands["coarse"]
        assert cells.shape == (8, 1, 3, 3) and cells.device.type == device.type
        assert torch.equal(batch.hr, enlarged(cells, 6).expand(-1, 3, -1, -1).float())
        assert torch.equal(batch.label, enlarged(cells, 6)[:, 0].long())
        assert torch.equal(batch.mask, enlarged(cells % 3 == 0, 6))
        assert torch.equal(batch.frames.double()[:, 1, 3], enlarged(cells, 2)[:, 0])
        assert torch.equal(batch.bands["fine"], enlarged(cells, 3).half())
        numbers = (cells[:, 0, 0, 0] // 1000).long().tolist()
        assert batch.name == [f"scene{n}" for n in numbers]
        assert batch.alphas[:, 0].tolist() == numbers
        assert batch.hr.is_contiguous(memory_format=torch.channels_last)
        assert batch.frames.is_contiguous()


@given(st.integers(3, 6), st.integers(3, 6), st.sampled_from([None, 6, 18]), st.booleans())
def test_the_gather_equals_cutting_one_by_one(height, width, patch_size, augment):
    scenes = [scene(n, height + (n if patch_size else 0), width) for n in range(3)]
    options = {"steps_per_epoch": 3, "patch_size": patch_size, "augment": augment}
    assert_same(*(TrainingBatches(data, 4, **options) for data in (scenes, Opaque(scenes))))


def test_all_places_and_orientations_are_equally_likely():
    image = torch.arange(12).view(1, 3, 4)
    (batch,) = TrainingBatches([{"x": image}], 4800, steps_per_epoch=1, patch_size=2)
    seen = Counter(map(tuple, batch.x.flatten(1).tolist()))
    windows = [image[0, i : i + 2, j : j + 2] for i in range(2) for j in range(3)]
    turned = [each.rot90(k) for w in windows for each in (w, w.flip(0)) for k in range(4)]
    assert seen.keys() == {tuple(each.flatten().tolist()) for each in turned}
    assert min(seen.values()) > 60 and max(seen.values()) < 140


@pytest.mark.parametrize("data", [[scene(0, 9, 9), scene(1, 9, 9)], Noise(range(4))])
def test_an_epoch_depends_on_nothing_but_its_arguments(data):
    def batches(**options):
        return TrainingBatches(data, 2, steps_per_epoch=3, patch_size=size, **options)

    size = 6 if isinstance(data, list) else None
    used = batches()
    epochs = [epoch(used, number) for number in range(3)]
    torch.manual_seed(9)
    assert_same(epoch(batches(), 2), epochs[2])
    for other in (epochs[1], list(batches(seed=1)), list(batches(rank=1, world_size=2))):
        with pytest.raises(AssertionError):
            assert_same(epochs[0], other)


def test_a_random_dataset_stays_random_and_leaves_the_generators_alone():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    (batch,) = TrainingBatches(Noise([0]), 8, steps_per_epoch=1)
    assert batch.x.unique().numel() == 24
    assert states() == before


@pytest.mark.parametrize(("is_random", "loads"), [(False, 3), (True, 6)])
def test_only_a_promise_makes_samples_load_once(is_random, loads):
    for source in (lambda d: TrainingBatches(d, 2, patch_size=4), EvaluationBatches):
        data = Counted(is_random)
        batches = source(data.shuffle() + [])  # noqa: RUF005
        assert [sum(b.batch_size for b in batches) for _ in range(2)] == [3, 3]
        assert len(data.loads) == loads


def test_a_transform_that_promises_nothing_runs_each_time_on_a_copy():
    def add_noise(entry):
        entry.hr += torch.rand(())
        return entry

    batches = TrainingBatches(Counted(False, transforms=add_noise), 3, steps_per_epoch=9)
    values = torch.cat([batch.hr[:, 0, 0, 0] for batch in batches])
    assert values.unique().numel() == 27 and values.max() < 2


def test_one_pass_has_each_sample_once_and_ranks_take_equal_steps():
    data = [{"name": str(n), "x": torch.zeros(2, 2)} for n in range(7)]
    alone = TrainingBatches(data, 3)
    assert len(alone) == 3 and [batch.batch_size for batch in alone] == [3, 3, 1]
    assert sorted(name for batch in alone for name in batch.name) == list("0123456")
    ranks = [list(TrainingBatches(data, 2, rank=r, world_size=3)) for r in range(3)]
    assert [len(each) for each in ranks] == [2, 2, 2]
    assert {name for each in ranks for batch in each for name in batch.name} == set("0123456")


def test_workers_give_the_same_batches_and_plain_errors():
    alone, helped = (TrainingBatches(Noise(range(6)), 2, num_workers=n) for n in (0, 1))
    next(iter(helped))
    for number in range(2):
        assert_same(epoch(alone, number), epoch(helped, number))
    with pytest.raises(UserError, match=r"^scene0 is 6×6, too small"):
        list(TrainingBatches(Opaque([scene(0, 1, 1)]), 1, patch_size=12, num_workers=1))


def test_files_are_kept_in_their_stored_types_even_when_these_differ(png, tmp_path, device):
    png("hr/a.png", (12, 10))
    png("hr/b.png", (8, 16), np.uint16)
    data = ImageFolders({"hr": tmp_path / "hr"}, scale=2)
    options = {"steps_per_epoch": 2, "patch_size": 4}
    batches = TrainingBatches(data, 5, device=device, **options)
    for fast, slow in zip(batches, TrainingBatches(Opaque(data), 5, **options), strict=True):
        torch.testing.assert_close((fast.hr.cpu(), fast.lr.cpu()), (slow.hr, slow.lr))
    assert batches._source.store.size == (120 + 2 * 128) * 5 // 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("wrap", [list, Opaque])
def test_cutting_never_waits_for_the_gpu(wrap):
    batches = TrainingBatches(wrap([scene(0, 5, 7)]), 4, patch_size=12, device="cuda")
    list(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(batch.hr.is_cuda for batch in batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("wrap", [list, Opaque])
def test_a_target_with_pixels_left_over_is_cut_in_line(wrap):
    lr = torch.rand(1, 5, 7)
    hr = torch.nn.functional.pad(enlarged(lr, 3), (0, 2, 0, 1), value=-1)
    (batch,) = TrainingBatches(wrap([{"lr": lr, "hr": hr}]), 40, steps_per_epoch=1, patch_size=12)
    assert torch.equal(batch.hr, enlarged(batch.lr, 3))


def test_a_fractional_scale_and_numpy_arrays_work():
    cells = torch.rand(1, 12, 11)
    data = [{"lr": enlarged(cells, 2).numpy(), "hr": enlarged(cells, 3).numpy()}]
    (batch,) = TrainingBatches(data, 9, steps_per_epoch=1, patch_size=6)
    assert torch.equal(enlarged(batch.hr, 2), enlarged(batch.lr, 3))


@pytest.mark.parametrize("wrap", [list, Opaque])
@pytest.mark.parametrize(
    ("second", "patch_size", "message"),
    [
        (scene(1, 2, 5), 18, "scene1 is 30×12, too small.*to 12 or less"),
        (scene(1, 4, 4), 16, "multiple of 6, like 18"),
        (scene(1, 4, 5), None, "'hr' has shape .* in scene. but .* in scene.*patch_size"),
        (scene(1, 4, 4) | {"hr": torch.ones(1, 24, 24)}, 6, "'hr' has shape"),
        (scene(1, 4, 4) | {"hr": torch.ones(3, 24, 31)}, 6, "scene1.*do not line up"),
        (scene(1, 4, 4) | {"hr": [torch.ones(24, 24)]}, 6, "'hr' of scene1 is a list of images"),
        ((torch.ones(2), torch.ones(2)), None, "gave a tuple"),
    ],
)
def test_samples_that_cannot_be_batched_are_named(wrap, second, patch_size, message):
    with pytest.raises(UserError, match=message):
        list(TrainingBatches(wrap([scene(0, 4, 4), second]), 2, patch_size=patch_size))


def test_unequal_samples_can_go_one_at_a_time():
    scenes = [scene(0, 2, 3), scene(1, 4, 1)]
    shapes = {batch.label.shape for batch in TrainingBatches(scenes, 1, augment=True)}
    assert shapes == {(1, 12, 18), (1, 24, 6)}


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"patch_size": 4.5}, {"steps_per_epoch": 0}, {"rank": 1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        TrainingBatches([{}], **{"batch_size": 1} | options)


class Spy(EntryTransform):
    """Counts as random, so everything after it runs for each patch."""

    def __init__(self, reach):
        self.reach, self.widths = reach, []

    def transform(self, entry):
        self.widths.append(entry.hr.shape[-1])
        return entry


def degraded(folder, *first):
    in_place = {"inputs": {"image": "lr"}}
    blur = GaussianBlur(1.0).set_io({"inputs": {"image": "hr"}, "outputs": "lr"})
    steps = [blur, Resize(0.5).set_io(in_place), JpegCompression(60).set_io(in_place)]
    return ImageFolders({"hr": folder}, transforms=[*first, *steps])


def test_degrading_around_a_patch_equals_degrading_the_whole_image(png, tmp_path):
    png("a.png", (160, 400, 3))
    local, unbounded = Spy(0), Spy(None)
    near, whole = (
        next(iter(TrainingBatches(degraded(tmp_path, spy), 6, steps_per_epoch=1, patch_size=16)))
        for spy in (local, unbounded)
    )
    assert torch.equal(near.hr, whole.hr) and torch.equal(near.lr, whole.lr)
    assert max(local.widths) < 130 and set(unbounded.widths) == {400}


def test_random_transforms_differ_for_each_patch_and_repeat_for_each_epoch(png, tmp_path):
    png("a.png", np.full((20, 20), 128))
    noise = GaussianNoise(0.1).set_io({"inputs": {"image": "hr"}, "outputs": "lr"})
    data = ImageFolders({"hr": tmp_path}, transforms=[RandomCrop(8), noise])
    batches = TrainingBatches(data, 4, steps_per_epoch=1)
    (batch,) = batches
    assert batch.lr.shape == (4, 1, 8, 8) and batch.lr[:, 0, 0, 0].unique().numel() == 4
    assert torch.equal(batch.hr, torch.full((4, 1, 8, 8), 128 / 255))
    assert_same([batch], batches)


@given(st.lists(st.integers(1, 2), max_size=9), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_evaluation_has_each_sample_once_batched_by_shape(sides, batch_size, world_size, keep):
    scenes = [scene(n, side, 2) for n, side in enumerate(sides)]
    for rank in range(world_size):
        batches = EvaluationBatches(scenes, batch_size, rank=rank, world_size=world_size, keep=keep)
        sizes = [batch.batch_size for batch in batches]
        assert len(sizes) == len(batches) and max(sizes, default=0) <= batch_size
        samples = [sample for batch in batches for sample in batch.unbatch()]
        assert_same(samples, map(type(samples[0]), scenes[rank::world_size]) if samples else [])
    assert len(EvaluationBatches([scene(0, 1, 1)] * 5, 2)) == 3


def test_evaluation_scores_the_same_random_images_in_every_epoch_and_world(device):
    alone = EvaluationBatches(Noise(range(4)), device=device)
    assert_same(alone, list(alone))
    assert_same(list(alone)[1::2], EvaluationBatches(Noise(range(4)), rank=1, world_size=2))
    assert torch.cat([batch.x for batch in alone]).unique().numel() == 12


def test_big_endian_arrays_are_taken():
    (batch,) = TrainingBatches([{"x": np.array([[[1.5, 2]]], ">f4")}], 1)
    assert batch.x.flatten().tolist() == [1.5, 2]
