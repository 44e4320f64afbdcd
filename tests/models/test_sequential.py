import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from srforge.data import Entry
from srforge.errors import UserError
from srforge.inference import Predictor
from srforge.models import Bicubic, Compact, Model, SequentialModel
from srforge.models.flow import FlowLine, parse_line
from srforge.transform import CopyFields, DataTransform


class Difference(Model):
    def forward(self, a, b):
        return a - b


class Halve(DataTransform):
    def transform(self, image):
        return image / 2


def test_lines_run_in_order_and_modules_are_reused():
    net, lr = Compact(2, log_var=True), torch.rand(1, 3, 5, 4)
    model = SequentialModel(
        {"net": net, "up": Bicubic(2), "minus": Difference(), "halve": Halve()},
        """
        lr -> net -> sr, log_var
        (image=lr) -> up -> base
        sr -> halve -> half
        base -> halve ->
        (b=sr, a=base) -> minus -> detail
        """,
    )
    entry = model(Entry(lr=lr))
    assert_close(entry.half, net(lr)[0] / 2)
    assert_close(entry.detail, Bicubic(2)(lr) / 2 - net(lr)[0])
    assert_close(model(lr), entry.detail)
    assert (model.input_fields(), model.output_fields()[0]) == (["lr"], "detail")
    assert model.trainable_params() == list(net.parameters())
    assert model.learning_rate == net.learning_rate


def test_io_renames_what_goes_in_and_out():
    inner = SequentialModel({"up": Bicubic(2)}, ["x -> up -> twice", "twice -> up -> y"])
    outer = SequentialModel({"inner": inner}, ["lr -> inner -> sr"])
    entry = Entry(lr=torch.rand(1, 1, 2, 3))
    assert outer(entry).sr.shape == (1, 1, 8, 12)
    assert list(inner.set_io({"inputs": {"x": "lr"}, "outputs": "sr"})(entry)) == ["lr", "sr"]


def test_plain_modules_and_entry_transforms_take_part_and_copies_are_independent():
    parts = {"twin": CopyFields({"lr": "same"}), "net": nn.Linear(1, 1, bias=False)}
    model = SequentialModel(parts, ["lr -> twin -> same", "same -> net -> sr"])
    twin = copy.deepcopy(model)
    twin.load_state_dict({"parts.net.weight": torch.tensor([[3.0]])})
    assert twin(torch.ones(1)) == 3
    assert model(torch.ones(1)) == parts["net"].weight != 3


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        (["lr -> upp -> sr"], "no module 'upp', only up. Did you mean 'up'"),
        (["lr -> up"], "1 arrow"),
        (["(imag=lr) -> up -> sr"], "Did you mean 'image'"),
        (["lr, hr -> up -> sr"], "one field for each of: image"),
        (["lr -> up ->"], "Name a field"),
        (["lr -> up -> lr"], "may not overwrite 'lr'"),
        (["mid -> up -> sr", "lr -> up -> mid"], "reorder the lines"),
        (["lr -> up -> sr, sr"], "different field names"),
        (["lr,, -> up -> sr"], "name is missing"),
        ([], "must be lines"),
    ],
)
def test_bad_flows_are_refused_when_built(flow, message):
    with pytest.raises(UserError, match=message):
        SequentialModel({"up": Bicubic(2)}, flow)


def test_a_missing_field_names_its_line():
    with pytest.raises(UserError, match=r"'lrr -> up -> sr' reads .* Did you mean 'lr'"):
        SequentialModel({"up": Bicubic(2)}, "lrr -> up -> sr")(Entry(lr=torch.rand(1, 1, 2, 2)))


names = st.from_regex(r"[a-zé_][a-z0-9_]{0,3}", fullmatch=True)


@given(st.lists(names, max_size=2), st.dictionaries(names, names, max_size=2), names, names)
def test_a_written_line_reads_back(positional, named, module, output):
    inputs = " , ".join([*positional, *(f"{key} = {field}" for key, field in named.items())])
    expected = FlowLine(tuple(positional), named, module, (output,))
    assert parse_line(f"({inputs})->{module} ->  {output}") == expected


tokens = st.sampled_from(["lr", "sr", "image", "image=", "=", ",", "(", ")", " ", "->", "\0", "-"])
side = st.lists(tokens, max_size=3).map("".join)


@settings(max_examples=300)
@given(st.lists(st.tuples(side, st.just("up") | side, side).map("->".join), max_size=2))
def test_any_flow_runs_or_is_a_user_error(flow):
    try:
        model = SequentialModel({"up": Bicubic(1)}, flow)
        entry = model(Entry({field: torch.ones(1, 1, 1, 1) for field in model.input_fields()}))
    except UserError as error:
        assert str(error)
    else:
        assert entry.keys() >= set(model.output_fields())


class Box(Model):
    """The mean of 9×9 pixels, enlarged."""

    reach = 4

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, image):
        return nn.functional.interpolate(nn.functional.avg_pool2d(image, 9, 1, 4), None, self.scale)


class Sum(DataTransform):
    reach = 0

    def transform(self, a, b):
        return a + b


@pytest.mark.parametrize(
    ("flow", "reach"),
    [
        (["lr -> up -> a", "a -> same -> b", "a, b -> sum -> sr"], 8),
        (["lr -> up -> a", "a, guide -> sum -> b", "b -> same -> sr"], None),
    ],
    ids=["one input", "a finer guide"],
)
def test_tiles_of_a_pipeline_give_the_result_of_the_whole_image(flow, reach):
    model = SequentialModel({"up": Box(4), "same": Box(1), "sum": Sum()}, flow)
    entry = Entry(name=["a"], lr=torch.rand(1, 1, 40, 40), guide=torch.rand(1, 1, 160, 160))
    tiled = Predictor(model, tile=16 if reach else 64, device="cpu")(entry)
    assert_close(tiled, model(entry).sr, atol=1e-5 if reach else 0.01, rtol=0)  # Or blended.
    assert model.reach == reach
