import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from srforge.errors import BadFileError
from srforge.files import NoPartnerError, pair_by_name


def pair(ours, theirs, **options):
    paths = {"hr": [f"hr/{s}.png" for s in ours], "lr": [f"lr/{s}.tif" for s in theirs]}
    return {stem: group["lr"].stem for stem, group in pair_by_name(paths, **options).items()}


@pytest.mark.parametrize("names", [["0801"], ["baby", "bird"], ["img_001", "img_002", "img_010"]])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("{}", "{}"),
        ("{}", "{}x4"),
        ("{}_SRF_2_HR", "{}_SRF_2_LR"),
        ("{}_SRF_2_HR", "{}_SRF_2_SelfExSR"),
        ("{}_HR", "{}_SwinIR"),
        ("{}", "{}x4_SwinIR"),
        ("{}_HR_x4", "{}_LRBI_x4"),
        ("HR_{}", "LR_{}"),
        ("{}", "Real-ESRGAN_{}"),
        ("set (1) {}-gt", "set (1) {}"),
    ],
)
def test_usual_affixes_pair_either_way_round(names, ours, theirs):
    ours, theirs = ([pattern.format(name) for name in names] for pattern in (ours, theirs))
    assert pair(ours, theirs[::-1]) == dict(zip(ours, theirs, strict=True))
    assert pair(theirs, ours[::-1]) == dict(zip(theirs, ours, strict=True))


def test_a_role_may_touch_a_number():
    assert pair(["HR001", "HR002"], ["LR002", "LR001"]) == {"HR001": "LR001", "HR002": "LR002"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["baby"], ["bird"]),
        (["0801", "0802"], ["0901", "0902"]),
        (["train_1", "train_2"], ["val_1", "val_2"]),
        (["img_1"], ["img_1_2"]),
        (["img_1"], ["img_10"]),
        (["tile_512"], ["tile_512x512"]),
        (["a_left", "b_left"], ["a_right", "b_right"]),
        (["red_car"], ["car_park"]),
        (["a", "b"], ["a_EDSR", "b_SwinIR"]),
        (["a_HR", "b_HR"], ["a_x2", "a_x4", "b_x2", "b_x4"]),
        (["1_x1", "2_x1"], ["1_x2_y7", "3_x5_y7"]),
    ],
)
def test_other_names_never_pair(ours, theirs):
    with pytest.raises(BadFileError, match=theirs[0]):
        pair(ours, theirs, allow_missing=True)


def test_unmatched_files_are_listed_or_left_out():
    with pytest.raises(BadFileError, match=r"(?s)not in lr: hr.b\.png.*not in hr: lr.dx2\.tif"):
        pair(["a", "b", "c"], ["ax2", "cx2", "dx2"])
    assert pair(["a", "b", "c"], ["ax2", "cx2", "dx2"], allow_missing=True) == {
        "a": "ax2",
        "c": "cx2",
    }


def test_only_what_all_folders_have_is_kept():
    paths = {"a": ["10.png", "2.png", "3.png"], "b": ["2.png", "10.png"], "c": ["3.png", "2.png"]}
    assert list(pair_by_name(paths, allow_missing=True)) == ["2"]


def test_two_files_with_one_stem_are_refused():
    with pytest.raises(BadFileError, match=r"a\.png and a\.jpg"):
        pair_by_name({"hr": ["a.png", "a.jpg"]})


def test_accents_pair_across_operating_systems():
    assert pair(["caf\u00e9"], ["cafe\u0301"]) == {"caf\u00e9": "cafe\u0301"}


@settings(max_examples=400)
@given(
    names=st.lists(st.from_regex(r"(im_|a|é )?[0-9]{1,2}(_[0-9])?", fullmatch=True), unique=True),
    places=st.lists(st.sampled_from(["hr", "lr", "hr lr", "hr lr"]), min_size=1, max_size=6),
    ours=st.sampled_from(["{}", "{}_HR", "GT_{}", "{}_SRF_4_HR"]),
    theirs=st.sampled_from(["{}", "{}x4", "LR_{}", "{}_SRF_4_LR", "{}_SwinIR_x4"]),
)
def test_files_pair_with_their_own_picture_or_not_at_all(names, places, ours, theirs):
    kept = list(zip(names, places, strict=False))
    hr = {ours.format(name): name for name, place in kept if "hr" in place}
    lr = {theirs.format(name): name for name, place in kept if "lr" in place}
    shared = set(hr.values()) & set(lr.values())
    if not shared:
        return
    pairs = pair(hr, lr, allow_missing=True)
    assert [hr[stem] for stem in pairs] == [lr[stem] for stem in pairs.values()]
    assert {hr[stem] for stem in pairs} == shared
    if len(shared) < len(kept):
        with pytest.raises(BadFileError):
            pair(hr, lr)


@settings(max_examples=300)
@given(*[st.sets(st.text("x1_hrLR é", min_size=1, max_size=7), min_size=1, max_size=3)] * 2)
def test_any_names_pair_one_to_one_and_symmetrically(ours, theirs):
    def outcome(first, second):
        try:
            return pair(first, second, allow_missing=True)
        except BadFileError:
            return {}

    forward, backward = outcome(ours, theirs), outcome(theirs, ours)
    assert forward == {stem: partner for partner, stem in backward.items()}
    assert len(forward) == len(backward)


def test_a_hundred_thousand_files_pair_in_seconds():
    stems = [f"set_a_img_{i:06}_SRF_2" for i in range(100_000)]
    paths = {key: [Path(f"{stem}_{key}.png") for stem in stems] for key in ("HR", "LR")}
    start = time.process_time()
    pairs = pair_by_name(paths)
    assert time.process_time() - start < 20
    assert [group["LR"] for group in pairs.values()] == paths["LR"]


def test_no_partner_is_told_from_other_faults_by_its_type():
    with pytest.raises(NoPartnerError):
        pair_by_name({"hr": ["a.png", "b.png"], "lr": ["a.png"]})
    with pytest.raises(BadFileError) as caught:
        pair_by_name({"hr": ["a.png", "a.jpg"], "lr": ["a.png"]})
    assert not isinstance(caught.value, NoPartnerError)
