import graphlib
import pickle
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from srforge.config import ConfigResolver, load
from srforge.errors import UserError

SHARED = """
    n: 3
    things:
      - {_target: collections.Counter, params: {a: '${n}'}}
    alias: ${ref:things}
    same: ${ref:things.0}
    through: ${ref:alias.0}
    anew: ${things.0}
    total: ${ref:things.0}.total()
    elements: ${ref:same}.elements()
    name: x${n}-${things[0].params.a}
    nested: {a: 1, b: '${.a}', c: '${..n}'}
    """


def test_a_reference_is_shared_and_an_interpolation_is_built_anew(resolver):
    built = resolver(SHARED)
    thing = built.resolve(built.config.things[0])
    assert thing == Counter(a=3)
    assert built.get("same") is built.get("through") is thing
    assert built.resolve(built.config.same) is built(built.config.things)[0] is thing
    assert built.get("anew") == thing
    assert built.get("anew") is not thing


def test_methods_text_and_relative_paths(resolver):
    built = resolver(SHARED)
    assert built.get("total") == built.resolve(built.config.total) == 3
    assert built.get("elements") == ["a", "a", "a"]
    assert built.get("name") == "x3-3"
    assert built.get("nested") == {"a": 1, "b": 1, "c": 3}


def test_a_key_may_be_chosen_by_another(resolver):
    built = resolver("sizes: {big: [9]}\nkind: big\na: ${sizes.${kind}}\nb: x${sizes.${kind}.0}")
    assert (built.get("a"), built.get("b")) == ([9], "x9")


def test_the_environment_can_be_read(resolver, monkeypatch):
    monkeypatch.setenv("SR_DATA", "/data")
    assert resolver("root: ${oc.env:SR_DATA}/t91").get("root") == "/data/t91"


def test_a_config_made_in_python_works():
    config = OmegaConf.create({"a": {"_target": "collections.Counter"}, "b": ["${ref:a}"]})
    built = ConfigResolver(config)
    assert built.resolve(config.b)[0] is built.resolve(config.a)
    assert built.resolve({"_target": "collections.Counter", "params": {"z": 1}}) == Counter(z=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: ${ref:modle}", "Did you mean 'model'"),
        ("a: ${model.param}", "Did you mean 'params'"),
        ("a: x${modle}", "Did you mean 'model'"),
        ("a: ${model.${b}}\nb: param", "Did you mean 'params'"),
        ("a: ['${ref:a.3}']", "list of 1"),
        ("a: ${ref:a}", "refers to itself"),
        ("a: ${a}", "refers to itself"),
        ("a: {b: '${a}'}", "refers to itself"),
        ("a: {b: {c: '${ref:a}'}}", "a.b.c needs a"),
        ("a: ${ref:a.b}", "refers to itself"),
        ("a: ${ref:model}.f(1)", "without arguments"),
        ("a: see ${ref:model}", "not a reference"),
        ("a: ${oc.env:SR_NOT_SET}", "SR_NOT_SET"),
        ("a: ???", "needs a value"),
    ],
)
def test_bad_references_are_refused_before_anything_is_built(write, text, message):
    config = load(write("model: {_target: os.mkdir, params: {path: built}}\n" + text))
    with pytest.raises(UserError, match=rf"(?s)^train.yaml:2: a.*{message}"):
        ConfigResolver(config)
    assert not Path("built").exists()


def test_a_missing_method_is_named(resolver):
    with pytest.raises(UserError, match=r"(?s)train.yaml:2: b.*Did you mean 'total'"):
        resolver("a: {_target: collections.Counter}\nb: ${ref:a}.totl()").get("b")


KEYS = st.sampled_from(["a", "b", "c"])
PATHS = st.lists(KEYS | st.just("0"), min_size=1, max_size=3).map(".".join)
PIECES = ["${", "}", "ref:", "a", "b", ".", "0", "[", "]", "()", ".copy()", "\\", " ", ":", "'"]
PIECES += ["oc.select:", "oc.decode:", "${a}", ","]
LEAVES = (
    st.integers(0, 3)
    | st.builds(
        str.format, st.sampled_from(["${{ref:{}}}", "${{{}}}", "x${{{}}}", "${{.{}}}"]), PATHS
    )
    | st.lists(st.sampled_from(PIECES), max_size=7).map("".join)
)
TREES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=5
)


@settings(max_examples=120)
@given(st.fixed_dictionaries(dict.fromkeys("abc", TREES)))
def test_any_references_resolve_or_are_refused_with_a_place(tree):
    try:
        built = ConfigResolver(tree).get()
    except UserError as error:
        assert str(error).startswith("config:")
    else:
        assert "Reference(" not in repr(built)
        assert "Broken(" not in repr(built)


@settings(max_examples=100)
@given(st.lists(st.lists(st.integers(0, 4), max_size=2), min_size=5, max_size=5), st.booleans())
def test_exactly_the_circular_graphs_are_refused(edges, shared):
    form = "${{ref:k{}}}" if shared else "${{k{}}}"
    tree = {f"k{i}": [form.format(j) for j in targets] for i, targets in enumerate(edges)}
    try:
        graphlib.TopologicalSorter(dict(enumerate(edges))).prepare()
    except graphlib.CycleError:
        with pytest.raises(UserError, match="refers to itself"):
            ConfigResolver(tree)
    else:
        built = ConfigResolver(tree).get()
        for i, targets in enumerate(edges):
            assert [
                part is built[f"k{j}"] for part, j in zip(built[f"k{i}"], targets, strict=True)
            ] == [shared] * len(targets)


@pytest.mark.parametrize(
    "text",
    [
        "${oc.select:a.b}",
        "${oc.select:a.none}",
        "${oc.select:a.none,7}",
        "${oc.select:.a.b,7}",
        "${oc.select:${oc.select:key}}",
        "${oc.dict.keys:a}",
        "${oc.dict.values:a}",
        "${oc.decode:'[${.a.b}, 2]'}",
        "${oc.env:SR_NOT_SET,${a.b}}/x",
        "${alias.list[1]}",
        r"\${a} and ${a.b}",
    ],
)
def test_a_text_means_what_it_means_to_omegaconf(text):
    tree = {"a": {"b": 3, "list": [4, 5]}, "alias": "${a}", "key": "a.b", "it": text}
    expected = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    assert ConfigResolver(tree).get() == expected


def test_an_error_has_its_place_and_its_suggestion_as_fields(resolver):
    with pytest.raises(UserError) as caught:
        resolver("a: 1\nb: {_target: L1, params: {wieght: 2}}").get("b")
    assert caught.value.place == ("train.yaml", 2, "b.params.wieght")
    assert caught.value.suggestion == "weight"
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
