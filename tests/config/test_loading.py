import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from srforge.config import ConfigResolver, load
from srforge.config.document import parse, to_yaml
from srforge.config.source import Problems, Source
from srforge.errors import UserError


def plain(config):
    return OmegaConf.to_container(config)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("1E+3", 1000.0),
        ("-.5e1", -5.0),
        ("10_000", 10000),
        ("[no, 010, 1:30]", ["no", "010", "1:30"]),
        ("[on, 0x1F, 2024-01-02, =]", ["on", "0x1F", "2024-01-02", "="]),
        ("[true, False, null, 0]", [True, False, None, 0]),
    ],
)
def test_scalars_keep_their_meaning_in_files_and_overrides(write, text, value):
    config = plain(load(write(f"a: {text}"), [f"b={text}"]))
    assert repr(config) == repr({"a": value, "b": value})


@pytest.mark.parametrize("key", ["lr", "0", "1.5", "true"])
def test_a_repeated_key_is_refused(write, key):
    with pytest.raises(ValueError, match=r"(?s)^train.yaml:4: a\..*twice, first on line 2"):
        load(write(f"a:\n  {key}: 1\n  other: 2\n  {key}: 3\n"))


def test_every_repeated_key_is_reported(write):
    with pytest.raises(UserError, match="2 problems") as caught:
        load(write("a: 1\na: 2\nb: {c: 1, 'c': 2}\n"))
    assert [str(p).splitlines()[0] for p in caught.value.problems] == [
        "train.yaml:2: a",
        "train.yaml:3: b.c",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_windows_file_with_accents_loads_the_same(write, encoding):
    text = "# zażółć\r\ndata:\r\n  root: données/été\r\n"
    assert plain(load(write(text.encode(encoding)))) == {"data": {"root": "données/été"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a:\n\tb: 1\n", r"(?s)train.yaml:2:.*tabs"),
        (b"a: 1\nb: {c: ${a}}\n", r"(?s)train.yaml:2:.*put quotes"),
        (b'a: "C:\\data\\x"\n', r"(?s)train.yaml:1:.*single quotes"),
        ("a: 1\nb: été".encode("cp1252"), r"(?s)train.yaml:2:.*Save it as UTF-8"),
        ("a: 1\nb:\xa02\n".encode(), r"(?s)train.yaml:2:.*no-break space"),
        (b"```yaml\na: 1\n```\n", "Markdown"),
        (b'a: "D:\\U20240101"\n', r"(?s)train.yaml:1:.*single quotes"),
        (b"", "is empty"),
        (b"- 1\n", "key: value"),
        (b"a: !!python/object/apply:os.getcwd []\n", "tag .* is not supported"),
        (b"a: !!int x\n", "is no int"),
        (b"a: 1\nb:\n  - ${a\n", r"train.yaml:3: b.0"),
        (b"? [a]\n: 1\n", "A key must be"),
    ],
)
def test_unreadable_text_is_refused_with_its_place(write, text, message):
    with pytest.raises(UserError, match=message):
        load(write(text))


def test_a_missing_file_offers_its_neighbour(write):
    write("a: 1")
    with pytest.raises(UserError, match=r"Did you mean 'train.yaml'"):
        load("trian.yaml")


def test_aliases_are_copies_and_merged_keys_may_be_replaced(write):
    text = "a: &a {x: 1, y: 2}\nb: *a\nc: {<<: *a, y: 3}\n"
    assert plain(load(write(text), ["b.x=5"])) == {
        "a": {"x": 1, "y": 2},
        "b": {"x": 5, "y": 2},
        "c": {"x": 1, "y": 3},
    }


def doubling(first, step):
    return f"k0: {first}\n" + "".join(f"k{i + 1}: {step(i)}\n" for i in range(35))


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "x" * 300_000,
        "a: " + "[" * 5000 + "]" * 5000,
        "a: &a [*a]",
        "a: &a {<<: *a}",
        doubling("&k0 [1]", lambda i: f"&k{i + 1} [*k{i}, *k{i}]"),
        doubling("&k0 {a: 1}", lambda i: f"&k{i + 1} {{<<: [*k{i}, *k{i}]}}"),
        doubling("[1]", lambda i: f"['${{k{i}}}', '${{k{i}}}']"),
        doubling("''", lambda i: f"${{k{i}}}${{k{i}}}"),
        doubling("''", lambda i: f"${{oc.select:k{i}}}" * 2),
        "v: v\n" + doubling("{v: ''}", lambda i: "{v: '" + f"${{k{i}.${{v}}}}" * 2 + "'}"),
        "a: " + "${" * 3000 + "a" + "}" * 3000,
        "a: " + "${f:'x'}" * 30_000,
        "".join(f"k{i}: ${{k{i + 1}}}\n" for i in range(400)) + "k400: 1",
        "".join(f"k{i}: ${{ref:k{i + 1}}}\n" for i in range(400)) + "k400: 1",
    ],
    ids=range(14),
)
def test_a_config_past_a_limit_is_refused_quickly(write, text):
    start = time.process_time()
    with pytest.raises(UserError, match="limit"):
        ConfigResolver(load(write(text)))
    assert time.process_time() - start < 3


def test_overrides_reach_lists_integer_keys_and_new_keys(write):
    text = "a: [1, {b: 2}]\nschedule: {0: x, 50: y}\nnone:\nm: {p: 1, q: 2}\n"
    overrides = ["a.1.b=3", "a[0]=0", "schedule.50=z", "schedule.9=w", "none.c=a=b", "m={q: 3}"]
    assert plain(load(write(text), overrides)) == {
        "a": [0, {"b": 3}],
        "schedule": {0: "x", 50: "z", 9: "w"},
        "none": {"c": "a=b"},
        "m": {"p": 1, "q": 3},
    }


@pytest.mark.parametrize(
    "overrides",
    [
        ["m._target=B", "m.params.y=2"],
        ["m.params.y=2", "m._target=B"],
        ["m={params: {y: 2}, _target: B}"],
    ],
)
def test_a_new_target_drops_the_old_params(write, overrides):
    config = load(write("m: {_target: A, params: {x: 1}, io: {outputs: sr}}"), overrides)
    assert plain(config.m) == {"_target": "B", "params": {"y": 2}, "io": {"outputs": "sr"}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs", "KEY=VALUE"),
        ("a.5=1", r"(?s)train.yaml \(command line\): a.5.*list of 1"),
        ("b.c=1", "has no keys"),
        ("b=[1", "The value of b"),
    ],
)
def test_a_bad_override_is_refused(write, override, message):
    with pytest.raises(UserError, match=message):
        load(write("a: [1]\nb: ${a}"), [override])


TEXT = st.sampled_from(["1e-4", "no", "010", "null", "<<", "", "1:30", "${a}"]) | st.text()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=10,
)


@given(VALUES)
def test_what_is_written_reads_back(value):
    assert repr(parse(to_yaml({"a": value}), Source(), Problems())) == repr({"a": value})
