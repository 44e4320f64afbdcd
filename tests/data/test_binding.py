import pytest

from srforge.data import Binding, Entry, Parameters


def scale(image, factor=2):
    return image * factor


def bind(role, io):
    return Binding("Scale", role, Parameters.of(scale), io)


@pytest.mark.parametrize(
    ("io", "expected"),
    [
        ({"inputs": {"image": "lr"}, "outputs": "sr"}, {"lr": 1, "hr": 10, "sr": 2}),
        ({"inputs": {"image": "lr", "factor": "hr"}}, {"lr": 10, "hr": 10}),
        ({"inputs": [{"image": "lr"}, {"image": "hr"}]}, {"lr": 2, "hr": 20}),
        (
            {"inputs": [{"image": "lr"}, {"image": "hr"}], "outputs": ["a", "b"]},
            {"lr": 1, "hr": 10, "a": 2, "b": 20},
        ),
    ],
)
def test_each_form_of_io(io, expected):
    entry = Entry(lr=1, hr=10)
    assert bind("transform", io).apply(scale, entry) == expected
    assert entry == {"lr": 1, "hr": 10}


def test_a_list_of_outputs_unpacks_a_tuple():
    binding = bind("model", {"outputs": ["sr", "log_var"]})
    assert binding.apply(lambda image, factor: (3, 4), {"image": 1}).log_var == 4
    with pytest.raises(ValueError, match=r"returned 1 result.*names 2"):
        binding.apply(scale, {"image": 1})


def test_a_model_may_not_overwrite_a_field():
    with pytest.raises(ValueError, match="overwrite the field 'image'"):
        bind("model", {"outputs": "image"}).apply(scale, {"image": 1})


def test_only_an_unbound_optional_input_may_be_absent():
    assert bind("metric", None).read({"image": 1}) == {"image": 1, "factor": 2}
    with pytest.raises(KeyError, match=r"'gian', but the entry holds image, gain. Did you mean"):
        bind("metric", {"inputs": {"factor": "gian"}}).read({"image": 1, "gain": 3})


@pytest.mark.parametrize(
    ("role", "io", "error", "message"),
    [
        ("model", {"inputs": {"imag": "lr"}}, ValueError, "image, factor. Did you mean 'image'"),
        ("model", {"input": {}}, TypeError, "Did you mean 'inputs'"),
        ("model", {"inputs": [{"image": "lr"}]}, TypeError, "one mapping"),
        ("model", {"outputs": ["a", "a"]}, TypeError, "different field names"),
        ("metric", {"outputs": "a"}, TypeError, "only inputs"),
        ("transform", {"inputs": [{}, {}], "outputs": ["a"]}, ValueError, "same length"),
        ("transform", "lr", TypeError, "must be a mapping"),
    ],
)
def test_a_bad_io_is_refused_when_bound(role, io, error, message):
    with pytest.raises(error, match=message):
        bind(role, io)
