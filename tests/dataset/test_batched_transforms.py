import pytest
import torch
import yaml

from srforge import transform as t
from srforge.dataset import ImageFolders, SubsetDataset, TrainingBatches
from srforge.errors import UserError
from srforge.experiment import Experiment, train
from srforge.transform.data.degradations import Degradation
from tests.dataset.test_batches import Opaque, assert_same, enlarged, epoch, scene
from tests.experiment.conftest import project  # noqa: F401

TO_LR, ON_LR = {"inputs": {"image": "hr"}, "outputs": "lr"}, {"inputs": {"image": "lr"}}
PATTERN = (torch.arange(3 * 90 * 120) ** 2 % 251).view(3, 90, 120) / 250


class Spy(t.DataTransform):
    reach = 0

    def __init__(self, batched=False):
        self.batched, self.shapes = batched, []
        self.set_io({"inputs": {"image": "hr"}})

    def transform(self, image):
        self.shapes.append(tuple(image.shape))
        return image


def batches(steps, samples=({"name": "a", "hr": PATTERN},), **options):
    options = {"steps_per_epoch": 3, "patch_size": 16} | options
    return TrainingBatches(SubsetDataset(samples, transforms=steps), 4, **options)


def test_a_batch_gets_the_patches_that_whole_images_would_give(device):
    """Up to the edges, where mirroring the image is what the blur and the reduction do."""
    steps = [Spy(True), t.GaussianBlur(1.5).set_io(TO_LR), t.Resize("1/3").set_io(ON_LR)]
    samples = [{"hr": PATTERN}, {"hr": PATTERN[:, :18, :21]}]
    whole = [SubsetDataset(samples, transforms=steps)[index] for index in range(2)]
    found = batches(steps, samples, patch_size=18, device=device)
    for batch, expected in zip(found, batches([], whole, patch_size=18), strict=True):
        torch.testing.assert_close(batch, expected, check_device=False)
        assert batch.lr.is_contiguous(memory_format=torch.channels_last)
    assert steps[0].shapes[-1] == (4, 3, 42, 42)


def test_jpegs_blocks_lie_where_the_whole_image_has_them():
    steps = [Spy(True), t.Resize(0.5).set_io(TO_LR), t.JpegCompression(40).set_io(ON_LR)]
    samples = [{"hr": torch.rand(3, 640, 640)}]
    alone = batches(steps, samples, batched_transforms=False)
    pairs = zip(batches(steps, samples), alone, strict=True)
    equal = [torch.equal(*both) for a, b in pairs for both in zip(a.lr, b.lr, strict=True)]
    assert sum(equal) >= 9  # A patch at the edge sees other padding.


@pytest.mark.parametrize("batched", [True, False])
def test_real_world_patches_meet_jpegs_blocks_at_every_offset(batched):
    """Or a network could learn where they lie. At quality 1, each block of a ramp is flat."""
    skipped = ("blur", "noise", "jpeg", "second_blur", "second_noise", "ringing")
    parts = dict.fromkeys(skipped, ()) | {"second_jpeg": t.JpegCompression(1)}
    step = t.RealWorldDegradation(2, resize=1, second_resize=1, **parts)
    samples = [{"hr": torch.linspace(0, 1, 256).expand(1, 80, -1)}]
    options = {"patch_size": 64, "augment": False, "steps_per_epoch": 12}
    offsets = set()
    for batch in batches([step], samples, batched_transforms=batched, **options):
        for hr, lr in zip(batch.hr[:, 0, 0], batch.lr[:, 0, 0], strict=True):
            edges, left = lr.diff().nonzero() + 1, round(255 * float(hr[0])) // 2
            assert not ((left + edges) % 8).any()
            offsets.update((edges % 8).flatten().tolist())
    assert offsets == set(range(8))


@pytest.mark.parametrize("wrap", [list, Opaque])
def test_every_field_stays_aligned(wrap, device):
    noise = t.GaussianNoise([0.01, 0.02]).set_io({"inputs": {"image": "hr"}, "outputs": "noisy"})
    noise.reach = 7  # So that the margin passes the edges.
    scenes = wrap([scene(0, 5, 7), scene(1, 9, 4)])
    for batch in batches([noise], scenes, patch_size=18, device=device):
        cells = batch.bands["coarse"]
        assert cells.shape == (4, 1, 3, 3) and cells.device.type == device.type
        assert torch.equal(batch.noisy.round(), enlarged(cells, 6).expand(-1, 3, -1, -1).float())
        assert torch.equal(batch.mask, enlarged(cells % 3 == 0, 6))
        assert torch.equal(batch.frames.double()[:, 1, 3], enlarged(cells, 2)[:, 0])
        assert batch.name == [f"scene{n}" for n in batch.alphas[:, 0].tolist()]
        assert all(len(each.unique()) == 9 for each in cells)


def test_a_batch_depends_on_its_seed_epoch_step_and_rank_alone(device):
    def flat(**options):
        grey = [{"hr": torch.full((3, 40, 40), 0.5)}]
        return batches([t.RealWorldDegradation(2)], grey, device=device, **options)

    used = flat()
    epochs = [epoch(used, number) for number in range(2)]
    torch.manual_seed(9)
    state, resumed = torch.get_rng_state(), flat()
    resumed.set_epoch(1)
    assert_same(resumed.starting_at(2), epochs[1][2:])
    assert torch.equal(torch.get_rng_state(), state)
    others = [*epochs[0], *epochs[1], *flat(seed=1), *flat(rank=1, world_size=2)]
    assert len(torch.cat([batch.lr for batch in others]).flatten(1).unique(dim=0)) > 40
    assert_same(flat(num_workers=1), epochs[0])
    assert_same(flat(memory_budget=0, scratch_budget=0), epochs[0])


def test_steps_of_a_users_own_run_on_samples_among_the_batched_ones():
    def brighten(entry):
        return entry | {"hr": entry.hr + torch.rand(())}

    class OwnNoise(t.GaussianNoise):
        def transform(self, image):
            assert image.ndim == 3
            return super().transform(image)

    near, middle, last = Spy(), Spy(True), Spy(True)
    steps = [brighten, near, middle, OwnNoise(0).set_io(TO_LR), last]
    steps += [t.Resize(0.5).set_io(ON_LR), t.GaussianNoise(0.01).set_io(ON_LR)]
    made = batches(steps, [{"hr": torch.zeros(1, 90, 90)}])
    first, *_ = made
    assert near.shapes[-1] == middle.shapes[-1] == (1, 24, 24) and last.shapes[-1] == (4, 1, 24, 24)
    assert len(first.hr.unique()) == 4 and "name" not in first
    assert (first.lr - first.hr[..., :8, :8]).std() == pytest.approx(0.01, rel=0.2)
    assert torch.equal(next(iter(made)).lr, first.lr)


def test_joined_sets_keep_their_own_steps_and_bit_depths(png, tmp_path):
    png("deep/a.png", torch.full((20, 20), 13107).numpy().astype("uint16"), "uint16")
    png("deep/b.png", torch.full((20, 20), 51).numpy())
    noisy = ImageFolders({"hr": tmp_path / "deep"}, transforms=t.GaussianNoise(0.1).set_io(TO_LR))
    clean = [{"name": "c", "hr": torch.full((1, 9, 9), 0.2), "lr": torch.full((1, 9, 9), 0.2)}]
    (batch,) = TrainingBatches(noisy + clean, 6, steps_per_epoch=1, patch_size=8)
    assert torch.allclose(batch.hr, torch.tensor(0.2))
    assert (batch.lr.std((1, 2, 3)) > 0.05).tolist() == [name != "c" for name in batch.name]


def test_without_a_patch_size_cropped_samples_are_degraded_together():
    spy = Spy(True)
    steps = [t.RandomCrop(17), t.RandomFlipRotate(), spy, t.RealWorldDegradation(4)]
    batch, *_ = batches(steps, patch_size=None, augment=True)
    assert spy.shapes[-1] == (4, 3, 17, 17)
    assert batch.hr.shape == (4, 3, 16, 16) and batch.lr.shape == (4, 3, 4, 4)


@pytest.mark.parametrize("workers", [0, 1])
def test_nothing_is_read_back_from_the_device(workers, monkeypatch):
    """The meta device holds no values, so any wait for one would fail. It has no generator."""
    monkeypatch.setattr(
        Degradation, "_for_each_value", lambda _, draw, like: draw(like.shape, device=like.device)
    )
    steps = [t.RealWorldDegradation(2, sharpen=True), t.RandomBlur(probability=0.5).set_io(ON_LR)]
    (batch,) = batches(steps, device="meta", steps_per_epoch=1, num_workers=workers)
    assert batch.lr.is_meta and batch.lr.shape == (4, 3, 8, 8)


@pytest.mark.parametrize("patch_size", [None, 16])
def test_wrong_units_are_refused_though_the_device_is_not_asked(patch_size):
    samples = [{"hr": PATTERN * 255}]
    with pytest.raises(UserError, match=r"\[0, 1\]"):
        list(batches([t.RealWorldDegradation(2)], samples, patch_size=patch_size, device="meta"))


def test_a_patch_must_be_a_multiple_of_the_scale():
    with pytest.raises(UserError, match="multiple of 3"):
        list(batches([t.RealWorldDegradation(3)]))


def test_sample_by_sample_the_draws_are_those_of_the_release():
    steps = [t.GaussianBlur([0.2, 2]).set_io(TO_LR), t.Resize(0.5).set_io(ON_LR)]
    steps.append(t.GaussianNoise([0, 0.1], 0.7).set_io(ON_LR))
    steps.append(t.JpegCompression([30, 95], 0.8).set_io(ON_LR))
    corners = next(iter(batches(steps, batched_transforms=False))).lr[:, 0, 0, 0] * 255
    assert corners.tolist() == pytest.approx([63, 128, 116, 92.1152], abs=1.1)


def test_a_run_of_an_earlier_edition_goes_on_sample_by_sample(project):  # noqa: F811
    noise = "{_target: GaussianNoise, params: {sigma: 0.1}, io: {inputs: {image: lr}}}"
    config, noisy = project(), [f"dataset.training.params.transforms={noise}"]
    alone = [*noisy, "training.batched_transforms=false"]
    path = train(config, noisy, "old").folder / "config.yaml"
    saved = yaml.safe_load(path.read_text())
    saved["_defaults"]["edition"] = 2
    saved["training"].pop("batched_transforms", None)
    path.write_text(yaml.safe_dump(saved))
    old, expected, new = (
        next(iter(Experiment(config, overrides, out).training_batches)).lr
        for overrides, out in ((noisy, "old"), (alone, "other"), (noisy, "other"))
    )
    assert torch.equal(old, expected) and not torch.equal(old, new)
