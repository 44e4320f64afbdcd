from pathlib import Path

import pytest
import torch

from srforge.config import ConfigResolver, load
from srforge.data import Entry
from srforge.errors import UserError

LOCAL = """
class Base:
    def __init__(self, weight: float = 1.0, flag: bool = False):
        self.weight = weight

class Child(Base):
    def __init__(self, size: int, items=(), **kwargs):
        super().__init__(**kwargs)
        self.size, self.items = size, items

def anything(**options):
    return options
"""


@pytest.fixture
def build(resolver):
    Path("beside.py").write_text(LOCAL)
    return lambda node: resolver(f"# A comment.\nit: {node}").get("it")


def test_a_module_beside_the_config_gets_plain_values(build):
    child = build("{_target: beside.Child, params: {size: 2, weight: 3, items: [{a: [1]}]}}")
    assert (child.size, child.weight, child.items) == (2, 3, [{"a": [1]}])
    assert (type(child.items), type(child.items[0])) == (list, dict)
    assert build("{_target: beside.anything, params: {x: {_target: beside.Base}}}")["x"].weight == 1
    assert build("{_target: beside.anything, params: null}") == {}


def test_each_config_gets_the_module_beside_it(write):
    for name in ("one", "two"):
        Path(name).mkdir()
        Path(name, "mine.py").write_text(f"def f(): return {name!r}")
        Path(name, "c.yaml").write_text("it: {_target: mine.f}")
        assert ConfigResolver(load(f"{name}/c.yaml")).get("it") == name


@pytest.mark.parametrize(
    ("node", "key", "message"),
    [
        ("{_target: beside.Child, params: {size: 1, wieght: 1}}", "params.wieght", "mean 'weight'"),
        ("{_target: beside.Child, params: {sise: 1}}", "params.sise", "mean 'size'"),
        ("{_target: beside.Child}", "params.size", "needs 'size'"),
        ("{_target: beside.Child, parms: {size: 1}}", "parms", "mean 'params'"),
        ("{_target: beside.Child, size: 1}", "size", "under params"),
        ("{_target: beside.Child, params: {size: 1.5}}", "params.size", "a whole number"),
        ("{_target: beside.Base, params: {flag: no}}", "params.flag", "true or false, not 'no'"),
        ("{_target: beside.Child, params: {size: '2'}}", "params.size", "without quotes"),
        ("{_target: beside.Base, params: [1]}", "params", "must be a mapping"),
        ("{_target: beside.Base, io: {inputs: {}}}", "io", "takes no io block"),
        ("{_target: beside.Chlid}", "_target", "mean 'Child'"),
        ("{_target: besid.Child}", "_target", "mean 'beside'"),
        ("{_target: Compcat}", "_target", "mean 'Compact'"),
        ("{_target: srforge.modls.Compact}", "_target", "mean 'models'"),
        ("{_target: srforge.models}", "_target", "is a module"),
        ("{_target: 3}", "_target", "must name a class"),
        ("{_target_: beside.Base}", "_target_", "mean '_target'"),
        (
            "{_target: Compact, params: {scale: 2}, io: {inputs: {img: lr}}}",
            "io.inputs.img",
            "image",
        ),
        ("{_target: torch.nn.Dropout, params: {p: 2}}", "", "between 0 and 1"),
    ],
)
def test_a_mistake_is_refused_once_with_its_place(build, node, key, message):
    with pytest.raises(UserError, match=message) as caught:
        build(node)
    assert str(caught.value).splitlines()[0] == f"train.yaml:2: it.{key}".rstrip(".")
    assert str(caught.value).count("train.yaml") == 1


def test_mistakes_in_parents_and_children_come_together(resolver):
    built = resolver("""
        loss:
          _target: LossCombiner
          params:
            nmae: both
            losses:
              - _target: L11
              - _target: SSIM
                params:
                  wieght: 0.1
        """)
    with pytest.raises(UserError) as caught:
        built.get("loss")
    assert [str(problem).splitlines()[0] for problem in caught.value.problems] == [
        "train.yaml:4: loss.params.nmae",
        "train.yaml:6: loss.params.losses.0._target",
        "train.yaml:9: loss.params.losses.1.params.wieght",
    ]
    assert "SSIM has no option 'wieght'. Did you mean 'weight'?" in str(caught.value)


def test_an_error_raised_later_gets_the_line_of_its_key(resolver):
    built = resolver("""
        copy: ${loss}
        loss:
          _target: L1
          io:
            inputs:
              y_mask: valid_msk
        """)
    image = torch.ones(1, 1, 2, 2)
    pattern = r"(?s)^train.yaml:6: copy.io.inputs.y_mask\n.*Did you mean 'valid_mask'"
    with pytest.raises(KeyError, match=pattern), built.locating():
        built.get("copy")(Entry(x=image, y=image, valid_mask=image))


def test_an_override_is_blamed_rather_than_the_file(resolver):
    with pytest.raises(TypeError, match=r"^train.yaml \(command line\): it.params.wieght"):
        resolver("it: {_target: L1}", "it.params.wieght=2").get("it")


def test_a_plain_module_takes_an_io_block(build):
    model = build("{_target: torch.nn.ReLU, io: {inputs: {input: lr}, outputs: sr}}")
    assert model(Entry(lr=torch.tensor([[-1.0, 2.0]]))).sr.tolist() == [[0, 2]]


@pytest.mark.parametrize(
    "options",
    [
        "params: {data_range: 1.0, weight: 0.5, name: theirs}",
        "params: {data_range: 1.0}, adapt: {weight: 0.5, name: theirs}",
    ],
)
def test_an_external_metric_is_adapted(build, options):
    pytest.importorskip("torchmetrics")
    target = "torchmetrics.image.PeakSignalNoiseRatio"
    metric = build(f"{{_target: {target}, {options}, io: {{inputs: {{x: sr, y: hr}}}}}}")
    scores = metric(Entry(sr=torch.full((1, 1, 4, 4), 0.1), hr=torch.zeros(1, 1, 4, 4)))
    assert scores["theirs"].final_value().item() == pytest.approx(20)
    assert scores.total_weighted().item() == pytest.approx(-10)


def test_adapter_options_on_a_native_metric_are_refused(build):
    with pytest.raises(TypeError, match=r"train.yaml:2: it"):
        build("{_target: L1, adapt: {weight: 0}}")
