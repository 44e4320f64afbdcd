"""What every metric promises. A new built-in joins by being listed in cases.py."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from srforge import metrics as m
from srforge.data import Entry, map_tensors, named_tensors
from srforge.files import to_float, to_stored
from srforge.metrics.wrappers.normalised import NormalisedScore
from tests.metrics.cases import ADAPTED, BATCH, BUILT_IN, CASES, USER_WRITTEN, images

BASES = {m.Metric, m.ConfusionMetric, m.ConfusionCount, m.ConfusionRatio}
NETWORKS = {m.LPIPS, m.VGGFeatureLoss, m.DISTS}
UNMASKED = {m.TBE, m.TorchMetricAdapter, m.PyIQAAdapter}
MASKED = [c for c in CASES if c.kind not in UNMASKED and "GAN" not in c.kind.__name__]
ON_DEVICE = [c for c in BUILT_IN if c.kind is not m.TBE]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


@pytest.fixture
def build(case, request):
    def backbone(network):
        return request.getfixturevalue("backbones")[network]

    return lambda **options: case.kind(**case.options(backbone), **options)


@pytest.fixture(autouse=True)
def _exact_networks(request, monkeypatch):
    """A network that is trained through may use TF32, which is coarser than these tests."""
    case = request.getfixturevalue("case") if "case" in request.fixturenames else None
    if case and case.kind in NETWORKS and torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")


@pytest.fixture
def metric(build):
    return build()


@pytest.fixture
def variants(build, metric):
    """The metric under each aggregate that it supports."""
    others = set(metric._stages.aggregations) - {metric.aggregate}
    return [metric, *(build(aggregate=aggregate) for aggregate in others)]


@pytest.fixture
def inputs(case, metric, device):
    return case.inputs(metric, device)


@pytest.fixture
def masked(case, inputs, device):
    """The inputs, with a mask if the metric takes one."""
    return inputs | {"y_mask": case.mask(device)} if case in MASKED else inputs


def final(metric, inputs):
    return metric(**inputs)[metric.name].final_value()


def same(actual, expected, tolerance=2e-5):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10, check_dtype=False)


def floats(inputs, function):
    return {
        n: function(v) if v.is_floating_point() and n != "y_mask" else v for n, v in inputs.items()
    }


def trained(metric, inputs):
    """The names of the inputs that a model would make."""
    names = ("x", "log_var", "real_score", "fake_score") * bool(metric.differentiable)
    return [name for name in names if name in inputs]


def value_and_gradients(metric, inputs):
    leaves = {name: inputs[name].clone().requires_grad_() for name in trained(metric, inputs)}
    scores = metric(**inputs | leaves)
    if leaves:
        scores.total_weighted().mean().backward()
    return scores[metric.name].final_value().detach(), {n: v.grad for n, v in leaves.items()}


def test_every_built_in_metric_is_under_contract():
    def descendants(kind):
        return {kind}.union(*map(descendants, kind.__subclasses__()))

    written = {
        kind
        for kind in descendants(m.Metric)
        if kind.__module__.startswith("srforge.") and kind.__doc__ and not kind.__subclasses__()
    }
    exported = {getattr(m, name) for name in m.__all__}
    exported = {kind for kind in exported if inspect.isclass(kind) and issubclass(kind, m.Metric)}
    assert written - exported == {NormalisedScore}  # The tests of the protocols cover it.
    assert exported - BASES == {case.kind for case in BUILT_IN + ADAPTED}


@over(CASES)
def test_the_three_calls_agree_and_change_no_input(case, metric, masked):
    names = metric.binding.parameters.names
    assert ("y_mask" in names) == (case in MASKED)
    before = map_tensors(torch.clone, masked)
    expected = final(metric, masked)
    assert expected.isfinite() and expected != 0

    metric.set_io({"inputs": {name: f"my_{name}" for name in masked}})
    entry = Entry({f"my_{name}": tensor for name, tensor in masked.items()})
    for scores in (
        metric(entry),
        metric(entry=entry),
        metric(**entry),
        metric(*map(masked.get, names)),
    ):
        assert scores[metric.name].final_value() == expected
        assert scores.total_weighted().shape == (BATCH,)
    assert len(entry) == len(masked)
    assert_close(masked, before, rtol=0, atol=0)


@over([case for case in CASES if not case.couples_samples])
def test_any_batching_and_any_split_over_processes_give_one_epoch_value(variants, masked):
    for metric in variants:
        expected = final(metric, masked)
        for cuts in [(0, 1, 2, 3), (0, 2, 3)]:
            epoch, states = m.MetricScores.empty(), []
            for start, stop in itertools.pairwise(cuts):
                scores = metric(**{name: tensor[start:stop] for name, tensor in masked.items()})
                epoch.add_scores(scores)
                states.append(pickle.loads(pickle.dumps(scores.state())))
            same(epoch[metric.name].final_value(), expected)
            gathered = m.MetricScores.from_states(states, {metric.name: metric.finalize})
            same(gathered[metric.name].final_value(), expected.cpu())


@over(MASKED)
def test_masked_content_changes_no_value_and_no_gradient(case, variants, masked):
    def filled(name, tensor, rubbish):
        if name == "y_mask" or (case.moves_mask and name == "x"):
            return tensor
        hidden = ~masked["y_mask"][:, 0] if tensor.ndim == 3 else ~masked["y_mask"]
        return tensor.masked_fill(hidden, rubbish if tensor.is_floating_point() else 255)

    for metric in variants:
        expected = value_and_gradients(metric, masked)
        for rubbish in torch.nan, torch.inf, -3.4e38, 500.0:
            spoilt = {name: filled(name, tensor, rubbish) for name, tensor in masked.items()}
            same(value_and_gradients(metric, spoilt), expected)
        for gradient in [] if case.moves_mask else expected[1].values():
            assert gradient.any() and not (gradient * ~masked["y_mask"]).any()


@over(MASKED)
def test_every_spelling_of_a_mask_gives_one_result(case, variants, inputs, device):
    mask = case.mask(device)
    full = mask.expand(BATCH, *case.shape)
    spellings = [mask.float(), mask.half(), mask.to(torch.uint8) * 255, mask.long(), mask[:, 0]]
    spellings += [full, full.float().contiguous()] + [mask * 0.25] * (not case.counts)
    for metric in variants:
        expected = final(metric, inputs | {"y_mask": mask})
        for spelling in spellings:
            same(final(metric, inputs | {"y_mask": spelling}), expected)
        same(final(metric, inputs | {"y_mask": torch.ones_like(mask)}), final(metric, inputs))


@over(MASKED)
def test_an_empty_sample_shows_zero_and_is_in_no_average(variants, masked):
    masked["y_mask"][1] = False
    for metric in variants:
        scores = metric(**masked)
        entry = scores[metric.name]
        same(entry.final_value(), final(metric, {n: v[::2] for n, v in masked.items()}))
        assert entry.left_out == 1
        if metric.aggregate == "macro":
            assert entry.raw[1] == 0 and scores.total_weighted()[1] == 0


@over(MASKED)
def test_an_empty_batch_scores_zero_with_a_zero_gradient(variants, masked):
    masked["y_mask"][:] = False
    for metric in variants:
        result, gradients = value_and_gradients(metric, masked)
        assert result == 0 and not any(gradient.any() for gradient in gradients.values())
        assert metric(**masked).is_empty()


@over(MASKED)
def test_bad_masks_are_refused(case, metric, inputs, device):
    mask = case.mask(device)
    with pytest.raises(ValueError, match=r"outside \[0, 1\]"):
        final(metric, inputs | {"y_mask": mask * 255.0})
    for misfit in mask[:1], mask[..., :1], mask[..., 1:, :], mask[0, 0], mask.repeat(1, 2, 1, 1):
        with pytest.raises(ValueError, match=f"{metric.name}.* cannot apply a mask"):
            metric(**inputs, y_mask=misfit)


@over(CASES)
def test_a_real_nan_is_never_a_clean_score(variants, masked):
    for name in masked:
        if name == "y_mask" or not masked[name].is_floating_point():
            continue
        spoilt = masked[name].clone()
        spoilt[1, :, spoilt.shape[2] // 2, spoilt.shape[3] // 2] = torch.nan
        for metric in variants:
            unused = name == "y" and isinstance(metric, m.TotalVariation)
            assert unused or final(metric, masked | {name: spoilt}).isnan()


@over(CASES)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_scored_in_float32_even_under_autocast(variants, masked, half, device):
    narrow = floats(masked, lambda tensor: tensor.to(half))
    widened = floats(narrow, torch.Tensor.float)
    for metric in variants:
        expected = final(metric, widened)
        assert final(metric, narrow).itemsize >= 4
        same(final(metric, narrow), expected)
        with torch.autocast(device.type, half):
            same(final(metric, widened), expected)


@over(CASES)
def test_integers_score_as_their_values_do(case, metric, masked):
    of_classes = "y" in metric.labels or isinstance(
        metric, m.ConfusionMetric | m.BinaryCrossEntropy
    )
    peak = 1 if of_classes else 255

    def stored(name, tensor):
        levels = 3 if name == "log_var" else peak
        return (tensor.clamp(0, 1) * levels).round() if tensor.is_floating_point() else tensor

    whole = {name: stored(name, tensor) for name, tensor in masked.items()}
    expected = final(metric, floats(whole, lambda v: v / 255) if case.unit_range else whole)
    for dtype in [torch.uint8] + [torch.uint16, torch.int64] * (not case.unit_range):
        same(final(metric, {n: v.to(dtype) for n, v in whole.items()}), expected, 1e-4)


@over(CASES)
def test_memory_layout_does_not_matter(metric, masked):
    def channels_last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    def strided(tensor):
        return tensor.repeat_interleave(2, -1)[..., ::2]

    expected = value_and_gradients(metric, masked)
    for layout in channels_last, strided, lambda tensor: tensor.mT.contiguous().mT:
        moved = map_tensors(layout, masked)
        same(final(metric, moved), expected[0])
        same(value_and_gradients(metric, moved), expected, 1e-4)


@over([case for case in CASES if "GAN" not in str(case) and case.kind is not m.TotalVariation])
def test_inputs_are_never_broadcast(metric, inputs):
    for name in inputs.keys() - {"x"}:
        given = inputs[name]
        misfits = [given[:1], given[..., 1:]]
        if name == "y" and not metric.labels:
            misfits += [given[:, 0], given[..., :1], given.repeat(1, 3, 1, 1)]
        for misfit in misfits:
            with pytest.raises(ValueError, match=metric.name):
                metric(**inputs | {name: misfit})


IMAGES = [case for case in BUILT_IN if case.data is images]
RELATIVE = [case for case in BUILT_IN if case.unit_range or case.kind is m.ERGAS]


def outcome(metric, inputs, refusal):
    """The value, or None if the call is refused with these words."""
    try:
        return final(metric, inputs)
    except ValueError as error:
        assert refusal in str(error)
        return None


@over(BUILT_IN)
def test_one_image_scores_as_itself_or_is_refused_whatever_its_first_axis(case, variants, inputs):
    # Label maps, logits and element-wise errors are [B, ...] by definition. Only their pooled and
    # unmasked means cannot depend on how the first axis is read.
    of_pixels = case in IMAGES and not variants[0]._stages.pointwise
    for metric in variants:
        if metric.labels or (isinstance(metric, m.ConfusionRatio) and metric.aggregate == "macro"):
            continue
        for masks in [False, True][: 1 + (of_pixels and case in MASKED)]:
            refused = set()
            for channels in 1, 3, 13:
                drawn = case.data((1, channels, *case.shape[1:]))
                batch = {name: drawn[name].to(inputs[name].device) for name in inputs}
                if masks:
                    batch["y_mask"] = torch.ones_like(batch["x"], dtype=torch.bool)
                    batch["y_mask"][0, 0, :1] = False
                image = {n: v[0].expand(channels, -1, -1) for n, v in batch.items()}
                found = outcome(metric, image, "x[None] for one image, or x[:, None] for a batch")
                refused.add(found is None)
                if found is not None:
                    same(found, final(metric, batch))
            assert len(refused) == 1


@over([case for case in IMAGES if case.kind is not m.SAM])  # SAM takes [B, C] as spectra.
def test_the_rows_of_one_plane_are_not_taken_for_a_batch(metric, inputs):
    plane = {name: tensor[0, 0] for name, tensor in inputs.items()}
    if (found := outcome(metric, plane, "[B, C, H, W]")) is not None:
        same(found, final(metric, {name: each[None, None] for name, each in plane.items()}))


@over([case for case in IMAGES if case.kind is not m.SAM and "SAM" not in case.label])
def test_planes_are_a_batch_in_a_collated_entry_and_in_bands(case, metric, masked):
    if case.kind in NETWORKS:
        return  # These have always needed the axis of the channels.
    expected = final(metric, {name: tensor[:, :1] for name, tensor in masked.items()})
    planes = {name: tensor[:, 0] for name, tensor in masked.items()}
    same(final(metric, planes | {"name": ["a", "b", "c"]}), expected)
    same(final(metric, {name: {"red": each} for name, each in planes.items()}), expected)


def in_other_units(x, y):
    yield x, to_stored(y, torch.uint8)
    yield to_stored(x, torch.uint8), y
    yield to_stored(x, torch.uint16), y
    yield to_stored(x, torch.uint16), to_stored(y, torch.uint8)


@over([case for case in IMAGES if case.kind not in (m.TBE, m.Regularizer, m.TotalVariation)])
def test_mixed_types_score_in_one_unit_or_are_refused(metric, masked):
    for x, y in in_other_units(masked["x"], masked["y"]):
        refusal = "the value of white"
        if (found := outcome(metric, masked | {"x": x, "y": y}, refusal)) is not None:
            same(found, final(metric, masked | {"x": to_float(x), "y": to_float(y)}), 1e-4)


@over(RELATIVE)
def test_the_picture_in_other_units_is_refused_unless_a_network_made_it(metric, masked):
    for gain, offset in (255, 0), (1 / 255, 0), (10000, 0), (65535, 0), (2, -1):
        wrong = masked | {"x": masked["y"].lerp(masked["x"], 0.5) * gain + offset}
        with pytest.raises(ValueError, match=f"{metric.name}.*other units"):
            final(metric, wrong)
        with pytest.raises(ValueError, match=f"{metric.name}.*other units"):
            final(metric, wrong | {"lr": masked["y"]})
        assert final(metric, wrong | {"name": ["a", "b", "c"]}).isfinite()
        assert final(metric, wrong | {"x": wrong["x"].requires_grad_()}).isfinite()


@over(RELATIVE)
def test_a_diverged_prediction_is_scored(metric, masked):
    x = masked["x"]
    noise = [torch.rand_like(x) * 255, torch.randn_like(x) * 1e4, torch.rand_like(x) / 255]
    flat = [torch.full_like(x, level) for level in (0, 0.002, 128, 1e30, torch.inf, torch.nan)]
    for garbage in *noise, *flat, x * 1000, x * -255, x + 255:
        final(metric, masked | {"x": garbage})


@over([case for case in BUILT_IN if case.unit_range])
def test_a_normalised_target_is_refused_and_honest_negatives_are_not(metric, masked):
    x, y = masked["x"], masked["y"]
    for shift, gain in (0.5, 2), (0.45, 1 / 0.225):
        with pytest.raises(ValueError, match=r"\[0, 1\].*below -0.25"):
            final(metric, masked | {"x": (x - shift) * gain, "y": (y - shift) * gain})
    stray, hidden = y.clone(), masked["y_mask"].clone()
    stray[0, 0, -1, -1], hidden[..., :3, :] = -3, False
    for honest in {"y": y - 0.4}, {"y": stray}, {"x": x * 4 - 2}:
        assert final(metric, masked | honest).isfinite()
    assert final(metric, {"x": x, "y": y.masked_fill(~hidden, -1), "y_mask": hidden}).isfinite()


@over(CASES)
def test_each_band_scores_as_it_would_alone(case, variants, masked, device):
    if variants[0]._whole_inputs:
        return _check_that_bands_score_as_their_stack(variants, masked)
    other = masked | case.inputs(variants[0], device)
    bands = {name: {"red": masked[name], "nir": other[name]} for name in masked}
    for metric in variants:
        alone = [final(metric, masked), final(metric, other)]
        for shared in {}, {name: masked[name] for name in masked.keys() & {"y_mask"}}:
            flat = metric(**bands | shared).as_raw_flat_dict()
            same([flat[f"{metric.name}.red"], flat[f"{metric.name}.nir"]], alone)
            if isinstance(metric, m.ConfusionCount):
                same(flat[metric.name], sum(alone))
            elif metric.aggregate != "custom":
                same(flat[metric.name], sum(alone) / 2)
    return None


def _check_that_bands_score_as_their_stack(variants, masked):
    bands = {name: {"visible": masked[name][:, :2], "nir": masked[name][:, 2:]} for name in "xy"}
    mask = masked["y_mask"]
    for metric in variants:
        for given in mask, {"visible": mask, "nir": mask}:
            same(final(metric, masked | bands | {"y_mask": given}), final(metric, masked))


@over(CASES)
def test_unmatched_bands_are_named_once_and_no_common_band_is_refused(metric, inputs):
    first, *others = inputs
    bands = {first: {"r": inputs[first], "nir": inputs[first]}}
    bands |= {name: {"r": inputs[name], "NIR": inputs[name]} for name in others[:1]}
    if not others:
        assert f"{metric.name}.nir" in metric(**bands).as_raw_flat_dict()
        return
    with pytest.warns(UserWarning, match="'nir'.*'NIR'") as warned:
        for _ in range(2):
            same(final(metric, inputs | bands), final(metric, inputs))
    assert len([each for each in warned if "NIR" in str(each.message)]) == 1
    del bands[first]["r"]
    with pytest.raises(ValueError, match="no band"):
        metric(**inputs | bands)


@over(CASES)
def test_gradients_are_true_and_float32_agrees_with_float64(case, variants, masked):
    if "y_mask" in masked:
        masked["y_mask"] = masked["y_mask"] * (torch.rand_like(masked["y_mask"].float()) / 2 + 0.5)
    exact = floats(masked, torch.Tensor.double)
    for metric in variants:
        result, gradients = value_and_gradients(metric, masked)
        expected, expected_gradients = value_and_gradients(metric, exact)
        same(result, expected)
        for name, gradient in gradients.items():
            wanted = expected_gradients[name]
            assert (gradient - wanted).norm() <= 2e-3 * wanted.norm()
        # Other libraries compute in float32.
        if not (names := trained(metric, exact)) or case in ADAPTED or case.detaches:
            continue

        def total(*leaves, metric=metric, names=names):
            return metric(**exact | dict(zip(names, leaves, strict=True))).total_weighted()

        leaves = [exact[name].clone().requires_grad_() for name in names]
        assert torch.autograd.gradcheck(total, leaves, fast_mode=True, nondet_tol=1e-9)


@over(CASES)
def test_perfect_flat_and_black_images_keep_everything_finite(variants, masked):
    perfect = masked | {"x": masked["y"]} if "y" in masked and masked["y"].ndim == 4 else masked
    flat = [
        floats(masked, lambda v, level=level: torch.full_like(v, level)) for level in (0, 0.5, 1)
    ]
    for metric in variants:
        for each in perfect, *flat:
            result, gradients = value_and_gradients(metric, each)
            assert all(tensor.isfinite().all() for tensor in [result, *gradients.values()])


@over(CASES)
def test_weight_and_direction_set_the_total_and_weight_zero_only_watches(build, masked):
    metric = build(weight=0.5, name="mine")
    leaves = floats(masked, lambda tensor: tensor.clone().requires_grad_())
    scores = metric(**leaves)
    sign = 0 if metric.aggregate == "custom" else 1 if metric.best_min else -1
    same(scores.total_weighted().mean(), 0.5 * sign * scores["mine"].final_value())
    metric.weight = 0
    watched = metric(**leaves)
    same(watched["mine"].final_value(), scores["mine"].final_value())
    assert not watched.total_weighted().any() and not watched["mine"].final_value().requires_grad


@over(CASES)
def test_options_are_honoured_or_refused(build, metric, masked):
    with pytest.raises(TypeError, match=r"wieght.*weight"):
        build(wieght=1)
    for aggregate in {"macro", "micro", "Micro"} - set(metric._stages.aggregations):
        with pytest.raises(ValueError, match="Supported"):
            build(aggregate=aggregate)
    if metric._stages.calculate_score and not metric.uses_reduction:
        with pytest.raises(TypeError, match="reduction"):
            build(reduction="sum")
    elif metric.aggregate == "macro" and not isinstance(metric, m.PSNR):
        summed, mapped = (
            build(reduction=how)(**masked)[metric.name].raw for how in ("sum", "none")
        )
        same(mapped.sum((1, 2, 3)), summed)
        counts = masked["y_mask"].expand_as(mapped).sum((1, 2, 3))
        same(summed / counts, metric(**masked)[metric.name].raw)


@over(BUILT_IN)
def test_a_metric_can_be_copied_and_stores_nothing_in_a_checkpoint(metric, masked):
    expected = final(metric, masked)
    assert not metric.state_dict() and not list(metric.parameters())
    for twin in copy.deepcopy(metric).half().train(), pickle.loads(pickle.dumps(metric)):
        same(final(twin, masked), expected)


# What the docs reserve, besides a metric's own options and what any torch module has.
RESERVED = """aggregate aggregation_note aggregations best_min binding calculate_score
differentiable downloads finalize labels masked_value name needs_batch_axis pointwise
reduce reduction reductions set_io uses_reduction weight actual indicator predicted ratio share
smooth soft"""
ORDINARY = """score measure inputs pairs frame white cap task traits terms metrics columns maths
error settle preparation decimals kernel check_values distance backbone"""


@over(BUILT_IN + USER_WRITTEN)
def test_a_subclass_may_use_any_name_that_is_not_reserved(case, metric, masked):
    options = {n for kind in case.kind.mro() for n in inspect.signature(kind.__init__).parameters}
    public = {name for name in dir(metric) if name[0] != "_"} - set(dir(torch.nn.Module()))
    assert public <= {*RESERVED.split(), *options}

    expected = final(metric, masked), m.traits_of(metric)
    metric.__class__ = type("Mine", (case.kind,), dict.fromkeys(ORDINARY.split(), 0.5))
    for name in ORDINARY.split():
        setattr(metric, name, 0.5)
    found = m.LossCombiner(metric)(**masked)[metric.name].final_value()
    assert (found, m.traits_of(metric)) == expected


def step(metric, inputs):
    """What a training step does with a criterion."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in trained(metric, inputs)}
    total = metric(**inputs | leaves).total_weighted().mean()
    return total.detach(), torch.autograd.grad(total, list(leaves.values())) if leaves else ()


class NoHostData(TorchDispatchMode):
    """Fails on any operation that takes more than a plain number from the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = dict(named_tensors(dict(enumerate(args))))
        assert function is not torch.ops.aten.lift_fresh.default, "torch.tensor(...) in a step"
        assert not any(tensor.is_cpu and tensor.ndim for tensor in given.values()), function
        return function(*args, **kwargs or {})


@over(ON_DEVICE)
def test_a_step_neither_reads_nor_sends_data_on_the_host(case, variants):
    # The meta device holds no values, so every read of one raises.
    inputs = case.inputs(variants[0], "meta")
    masks = [{"y_mask": case.mask("meta").float()}] * (case in MASKED)
    for metric in variants:
        for mask in {}, *masks:
            step(metric, inputs | mask)
            with NoHostData():
                assert step(metric, inputs | mask)[0].is_meta


@over(ON_DEVICE)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_replays_as_a_cuda_graph(case, variants):
    masks = [{"y_mask": case.mask("cuda").float()}] * (case in MASKED)
    for metric in variants:
        for mask in {}, *masks:
            static = case.inputs(metric, "cuda") | mask
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step(metric, static)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):  # Capture fails if anything waits for the device.
                replayed = step(metric, static)
            for name, tensor in case.inputs(metric, "cuda").items():
                static[name].copy_(tensor)
            graph.replay()
            same(replayed, step(metric, static), 1e-3)


# Tracing is slow, so a case stands for those that run the same code.
_TRACED = """L1 MGE TotalVariation SAM ERGAS PSNR-luma MSSSIM LPIPS Regularizer DiceLoss-logits
MCC-soft BinaryCrossEntropy CrossEntropy RaGANGeneratorLoss UncertaintyLoss CorrectedLoss-L1
DISTS FFTLoss LDL-averaged LossAdapter"""


@over([case for case in ON_DEVICE if str(case) in _TRACED.split()])
def test_a_metric_compiles_as_one_graph(case, metric):
    inputs = case.inputs(metric) | ({"y_mask": case.mask().float()} if case in MASKED else {})
    inputs |= {name: inputs[name].requires_grad_() for name in trained(metric, inputs)}

    def total(fields):
        return metric(fields).total_weighted()

    expected = total(Entry(inputs))
    torch.compiler.reset()
    same(torch.compile(total, backend="eager", fullgraph=True)(Entry(inputs)), expected)
