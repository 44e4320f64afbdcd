"""What every built-in transform must do. A new one needs one line in a list here."""

import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close

from srforge import transform as t
from srforge.data import Entry, FieldSpec, map_tensors, named_tensors

OF_FIELDS = [
    t.Multiply(2),
    t.Divide(2),
    t.ToFloat(),
    t.Clamp(0.2, 0.8),
    t.Quantize(4),
    t.Sigmoid(),
    t.Softmax(),
    t.Threshold(),
    t.Standardize(mean=[1, 2, 3], std=[4, 5, 6]),
    t.Destandardize(mean=[1, 2, 3], std=[4, 5, 6]),
    t.Resize("1/3"),
    t.CropBorder(1),
    t.MakeShapeDivisibleBy(4),
    t.SelectChannels([2, 0]),
    t.ToLuma(),
    t.GaussianBlur(1.0),
    t.GaussianNoise(0),
    t.JpegCompression(50),
    t.PoissonNoise(0),
    t.RandomBlur(1.0, {"isotropic": 1}, size=5),
    t.SincFilter(2.0, size=7),
    t.Sharpen(sigma=1),
    t.RandomResize(0.5, reduce_by=3, methods="bicubic"),
    t.RandomChoice([[t.GaussianBlur(1.0), t.Clamp()], []], [1, 0]),
    t.Inverse(t.Standardize(mean=[1, 2, 3], std=2)),
]
OF_ENTRIES = [
    t.IgnoreValue(2).set_io({"inputs": {"labels": "label"}}),
    t.RenameFields({"image": "picture"}),
    t.CopyFields({"image": "copy"}),
    t.RemoveFields("label"),
    t.SelectBands("bands", ["nir"]),
    t.StackBands("bands"),
    t.ChooseClearestImages(2),
    t.RegisterFrames(),
    t.RandomCrop(8),
    t.RandomFlipRotate(),
    t.RealWorldDegradation(2, sharpen=True).set_io({"inputs": {"image": "image"}}),
]
EVERY = OF_FIELDS + OF_ENTRIES


def over(transforms):
    return pytest.mark.parametrize("transform", transforms, ids=lambda each: type(each).__name__)


def sample(name="a", side=48):
    return Entry(
        name,
        image=torch.rand(3, side, side),
        label=torch.randint(3, (1, side, side)),
        bands={"red": torch.rand(1, side, side), "nir": torch.rand(1, side, side)},
        lrs=torch.rand(1, 3, side, side),
        qms=torch.rand(1, 3, side, side) > 0.5,
    )


def same(actual, expected):
    assert_close(dict(named_tensors(actual)), dict(named_tensors(expected)))


def test_every_built_in_transform_is_under_contract():
    exported = {kind for name in t.__all__ if inspect.isclass(kind := getattr(t, name))}
    exported = {kind for kind in exported if issubclass(kind, t.DataTransform | t.EntryTransform)}
    assert exported - {t.DataTransform, t.EntryTransform} == {type(each) for each in EVERY}


@over(EVERY)
def test_the_entry_stays_whole_and_the_seed_decides_the_result(transform):
    entry = sample()
    before, generator = map_tensors(torch.clone, entry), torch.get_rng_state()
    result = transform(entry)
    same(entry, before)
    assert result.name == "a"
    assert transform.random or torch.equal(torch.get_rng_state(), generator)

    copy = pickle.loads(pickle.dumps(transform))
    torch.set_rng_state(generator)
    same(copy(entry), result)
    assert repr(copy) == repr(transform)
    assert "0x" not in repr(transform)


@over([each for each in EVERY if not each.random])
def test_a_batch_gets_what_its_samples_would(transform):
    samples = [sample(name) for name in "abc"]
    same(transform(Entry.collate(samples)), Entry.collate(list(map(transform, samples))))


@over([each for each in EVERY if each.batched])
def test_a_batched_step_draws_from_its_generator_alone(transform):
    batch, state = Entry.collate([sample("a"), sample("b")]), torch.get_rng_state()
    same(*(transform.drawing_from(torch.Generator().manual_seed(1))(batch) for _ in range(2)))
    assert torch.equal(torch.get_rng_state(), state) and transform.generator is None


# That one states the margin that it wants, since its rarest draws reach across a patch.
@over([e for e in EVERY if e.reach is not None and not isinstance(e, t.RealWorldDegradation)])
def test_nothing_beyond_the_stated_reach_matters(transform):
    entry, other = sample(), sample()
    near = slice(0, 24 + transform.reach)
    for (_, kept), (_, changed) in zip(named_tensors(entry), named_tensors(other), strict=True):
        changed[..., near] = kept[..., near]
    left, right = (
        map_tensors(lambda image: image[..., : image.shape[-1] // 2], transform(each))
        for each in (entry, other)
    )
    same(left, right)


@over(EVERY)
def test_it_declares_its_role_and_what_it_writes(transform):
    assert transform.role in ("prepare", "degrade", "augment")
    entry = sample()
    result = transform(entry)
    if (links := transform.links()) is not None:
        before = dict(named_tensors(entry))
        changed = {n.split(".")[0] for n, t in named_tensors(result) if t is not before.get(n)}
        assert changed - {"qms"} <= {link.result for link in links}


@over([each for each in OF_FIELDS if each.inverse()])
def test_its_inverse_undoes_it(transform):
    image = torch.rand(2, 3, 4, 5)
    assert_close(transform.inverse()(transform(image)), image)
    assert transform.inverse().inverse().same_as(transform)


@over(
    [each for each in OF_FIELDS if each.keeps_units and each.written(FieldSpec()).kind == "image"]
)
def test_a_step_that_keeps_units_keeps_mid_grey(transform):
    assert transform(torch.full((1, 3, 9, 9), 0.5)).mean().item() == pytest.approx(0.5, abs=0.01)


@over(OF_FIELDS)
def test_samples_batches_stacks_and_bands_agree(transform, device):
    # Three frames and three channels: only the right reading of the axes gives equal results.
    images = torch.rand(3, 3, 9, 6, device=device)
    expected = torch.stack([transform(Entry("a", image=image)).image for image in images])
    stack = images.transpose(0, 1)

    assert_close(transform(images), expected)
    assert_close(transform(Entry(["a", "b", "c"], image=images)).image, expected)
    assert_close(transform(Entry("a", image=stack)).image.transpose(0, 1), expected)
    assert_close(transform(Entry(["a"], image=stack[None])).image[0].transpose(0, 1), expected)
    bands = transform(Entry("a", image={"x": images[0], "y": images[1]})).image
    assert_close(bands, {"x": expected[0], "y": expected[1]})
