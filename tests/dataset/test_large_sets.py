"""A large set is decoded as it is used, and gives the batches that it would give from memory."""

import errno
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from srforge import progress
from srforge.dataset import (
    ConcatDataset,
    EvaluationBatches,
    ImageFolders,
    PatchedDataset,
    SubsetDataset,
    TrainingBatches,
)
from srforge.dataset.batching import decoded, scratch
from srforge.dataset.batching.gather import Gatherer
from srforge.dataset.sources.file_dataset import FileDataset
from srforge.errors import BadFileError, UserError
from srforge.transform import GaussianBlur, GaussianNoise, Multiply, Resize
from srforge.transform.base import EntryTransform
from tests.dataset.test_batches import Opaque, assert_same, epoch, scene

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs locks, fork and /proc"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork"),
]

COUNT, PROBES = 24, {0, 12, 23}
ON_HR, ON_LR = {"inputs": {"image": "hr"}}, {"inputs": {"image": "lr"}}


@pytest.fixture(autouse=True)
def _ten_is_many(monkeypatch):
    monkeypatch.setattr(decoded, "SMALL_COUNT", 10)


@pytest.fixture
def photos(png, tmp_path):
    """A dataset of them. Every fifth has 16 bits, so that pixels differ in size."""
    for n in range(COUNT):
        png(f"hr/{n}.png", *([(32, 40), np.uint16] if n % 5 == 4 else [(32, 32 + n, 3)]))
    return lambda **options: ImageFolders({"hr": tmp_path / "hr"}, **{"scale": 2} | options)


@pytest.fixture
def batches(tmp_path):
    def make(dataset, **options):
        options = {"patch_size": 8, "spill_dir": tmp_path} | options
        return TrainingBatches(dataset, 4, **options)

    return make


@pytest.fixture
def reads(monkeypatch):
    """The samples that have been decoded."""
    found, read = [], FileDataset._read
    monkeypatch.setattr(FileDataset, "_read", lambda d, i: found.append(i) or read(d, i))
    return found


def at_once(dataset, number=0, **options):
    """An epoch of a set that is decoded whole, into memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoded, "SMALL_COUNT", 10**6)
        return epoch(TrainingBatches(dataset, 4, **{"patch_size": 8} | options), number)


def kept(tmp_path):
    return sorted(path for path in tmp_path.glob("srforge-*/*") if path.name != "lock")


def damage(path):
    """Past the header, and with the file's end intact."""
    data = path.read_bytes()
    path.write_bytes(data[:100] + bytes(200) + data[300:])


class OwnNoise(EntryTransform):
    def transform(self, entry):
        entry.hr = entry.hr + torch.rand(())
        return entry


def degrading():
    blur = GaussianBlur([0.2, 1.0]).set_io(ON_HR | {"outputs": "lr"})
    return [blur, Resize(0.5).set_io(ON_LR), GaussianNoise([0, 0.1]).set_io(ON_LR)]


SETS = {
    "plain": lambda photos: photos(),
    "fixed": lambda photos: photos(transforms=Multiply(2).set_io(ON_HR)),
    "degraded": lambda photos: photos(scale=None, transforms=degrading()),
    "own": lambda photos: photos(transforms=OwnNoise()),
    "joined": lambda photos: ConcatDataset(
        [photos().take(15), photos(scale=None, transforms=degrading()).take(9)]
    ),
    "tiles": lambda photos: PatchedDataset(photos().take(4), {"hr": 16}),
}
ROOMS = {
    "scratch": {},
    "memory": {"scratch_budget": 0},
    "some of each": {"memory_budget": 20_000, "scratch_budget": 30_000},
    "nowhere": {"memory_budget": 0, "scratch_budget": 0},
}


@pytest.mark.parametrize("kind", SETS)
def test_batches_do_not_depend_on_where_the_images_are(kind, photos, batches, device):
    expected = [at_once(SETS[kind](photos), number, device=device) for number in range(2)]
    for room in (*ROOMS.values(), {}):  # The last finds what the first has kept.
        loader = batches(SETS[kind](photos), device=device, **room)
        for number in range(2):
            assert_same(epoch(loader, number), expected[number])
        assert_same(loader.starting_at(3), expected[1][3:])
        del loader


def test_streamed_patches_are_those_of_the_files(photos, batches):
    assert_same(batches(photos(), **ROOMS["some of each"]), batches(Opaque(photos())))


@pytest.mark.parametrize("room", ROOMS)
def test_fields_of_every_type_and_depth_survive(room, batches):
    scenes = [scene(n, 3, 4) for n in range(12)]
    options = {"patch_size": 12, "rank": 1, "world_size": 2}
    assert_same(batches(scenes, **options | ROOMS[room]), batches(Opaque(scenes), **options))


def test_workers_share_the_scratch_file(photos, batches, reads):
    expected = at_once(SETS["own"](photos))
    assert_same(batches(SETS["own"](photos), num_workers=1), expected)
    reads.clear()
    assert_same(loader := batches(SETS["own"](photos)), expected)
    assert set(reads) == PROBES
    as_if_spawned = pickle.loads(
        pickle.dumps(batches(photos(), num_workers=1)._first_source().decoded)
    )
    assert torch.equal(as_if_spawned.staged(5).finished().hr, loader.dataset.load(5).hr)


def test_the_first_batch_decodes_little_and_the_next_are_decoded_meanwhile(photos, batches, reads):
    many = SubsetDataset(photos(), [*range(COUNT)] * 200)
    next(running := iter(batches(many)))
    deadline = time.monotonic() + 60
    while len(reads) < 3 + 4 + 8 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert 3 + 4 + 8 <= len(reads) <= 5 + 4 + 32
    threads = threading.active_count()
    running.close()
    assert threading.active_count() < threads


def test_once_all_is_decoded_the_set_is_cut_as_a_small_one_is(photos, batches, reads):
    loader = batches(photos())
    for number in range(2):
        epoch(loader, number)
    assert isinstance(loader._source, Gatherer) and sorted(reads) == list(range(COUNT))


@pytest.mark.parametrize("count", [8, COUNT])
def test_ranks_keep_one_copy(count, photos, batches, reads, tmp_path):
    ranks = [batches(photos().take(count), rank=r, world_size=2) for r in range(2)]
    for number in range(6):
        for loader in ranks:
            epoch(loader, number)
    (file,) = kept(tmp_path)
    assert len(reads) == count + 3 and set(reads) == set(range(count))
    pixels = sum(entry.hr.numel() * 5 // 4 for entry in photos().take(count))
    assert pixels < file.stat().st_size < 1.5 * pixels


def test_a_later_run_decodes_only_the_files_that_have_changed(
    photos, batches, reads, png, tmp_path
):
    list(batches(photos()))
    before = (tmp_path / "hr/5.png").stat()
    png("hr/5.png", (32, 37, 3))
    os.utime(tmp_path / "hr/5.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (tmp_path / "hr/5.png").stat().st_size == before.st_size
    expected = at_once(photos())
    reads.clear()
    assert_same(batches(photos()), expected)
    assert sorted(reads) == sorted({5, *PROBES})


def test_other_options_and_other_choices_of_samples_are_decoded_anew(photos, batches):
    def variants(factor, order):
        rest = photos(transforms=Multiply(factor).set_io(ON_HR))
        return ConcatDataset([photos().take(1), SubsetDataset(rest, order)])

    for factor, order in (2, range(20)), (3, range(20)), (3, range(20)[::-1]):
        assert_same(batches(variants(factor, order)), at_once(variants(factor, order)))


def test_a_transform_that_two_sets_shared_does_not_stand_for_both_in_a_later_run(photos, batches):
    def joined(*steps):
        return ConcatDataset([photos(transforms=step) for step in steps])

    weak, strong = (GaussianNoise([0, most]).set_io(ON_HR) for most in (0.1, 0.9))
    list(batches(joined(weak, weak)))
    assert_same(batches(joined(weak, strong)), at_once(joined(weak, strong)))


def test_another_scale_or_reading_of_the_same_files_is_decoded_anew(photos, batches):
    for options in {}, {"scale": 4}, {"scale": None}, {"always_mask": ["hr"]}:
        assert_same(batches(photos(**options)), at_once(photos(**options)))


def test_launches_that_look_alike_share_no_other_data(batches, monkeypatch):
    loaders = []
    for value in 1, 2:
        monkeypatch.setattr("srforge.dataset.batching.reuse._sets_shared", iter([0]))
        samples = [{"x": torch.full((1, 32, 32), float(value * bool(n)))} for n in range(8)]
        loaders.append(batches(samples, world_size=2))
        assert max(batch.x.max() for batch in loaders[-1]) == value


def test_a_discarded_file_goes_with_its_last_user(photos, batches, tmp_path):
    ranks = [batches(photos(), rank=rank, world_size=2) for rank in range(2)]
    for rank in range(2):
        list(ranks[rank])
        ranks[rank].discard_scratch()
    while ranks:
        assert kept(tmp_path) and list(ranks.pop())
        gc.collect()
    assert not kept(tmp_path)


def test_what_a_users_code_has_made_is_never_reused(photos, batches, tmp_path, monkeypatch):
    class Gain(EntryTransform):
        random = False

        def transform(self, entry):
            entry.hr = entry.hr * float(os.environ["GAIN"] if entry.name == "5" else 1)
            return entry

    for gain in "23":
        monkeypatch.setenv("GAIN", gain)
        loader = batches(photos(transforms=Gain()), memory_budget=0)
        assert_same(loader, at_once(photos(transforms=Gain())))
        assert kept(tmp_path)
    del loader
    gc.collect()
    assert not kept(tmp_path)


@pytest.mark.parametrize("harm", ["zeros", "cut", "table"])
def test_harmed_records_are_decoded_again(harm, photos, batches, tmp_path):
    list(batches(photos()))
    gc.collect()
    (file,) = kept(tmp_path)
    data, half = file.read_bytes(), file.stat().st_size // 2
    harmed = {
        "zeros": data[:half] + bytes(len(data) - half),
        "cut": data[:half],
        "table": data[:20] + b"\xff" * 300 + data[320:],
    }
    file.write_bytes(harmed[harm])
    assert_same(batches(photos()), at_once(photos()))


@pytest.mark.parametrize("writes", [30, 31, 32])
def test_a_process_that_is_killed_in_mid_write_leaves_the_rest_of_use(
    writes, photos, batches, reads
):
    def run():
        write, counted = os.pwrite, iter(range(writes))

        def dying(file, data, at):
            if next(counted, None) is None:
                write(file, data[: len(data) // 2], at)
                os.kill(os.getpid(), signal.SIGKILL)
            return write(file, data, at)

        os.pwrite = dying
        torch.set_num_threads(1)
        list(batches(photos()))

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    found = list(batches(photos()))
    assert len(reads) == 3 + COUNT - 10
    assert_same(found, at_once(photos()))


def test_a_full_disk_costs_a_warning(photos, batches, monkeypatch, caplog):
    write = os.pwrite

    def filling(file, data, at):
        if at >= 30_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data[: 30_000 - at], at)

    monkeypatch.setattr(os, "pwrite", filling)
    assert_same(batches(photos(), memory_budget=10_000), at_once(photos()))
    assert caplog.text.count("No space left on device") == 1


def test_the_budgets_hold(photos, batches, tmp_path):
    list(loader := batches(photos(), **ROOMS["some of each"]))
    assert 24_000 < sum(file.stat().st_size for file in kept(tmp_path)) <= 30_000
    assert 14_000 < sum(block.used for block in loader._source.decoded._blocks) <= 20_000


def test_mapped_images_do_not_stay_resident(tmp_path):
    data = [{"x": torch.ones(1, 512, 512)}] * 8
    loader = TrainingBatches(data, 8, patch_size=256, memory_budget=0, spill_dir=tmp_path)
    assert all(batch.x.eq(1).all() for batch in loader)
    mapping = Path("/proc/self/smaps").read_text().split(str(tmp_path))[1].split()
    assert int(mapping[mapping.index("Size:") + 1]) >= 8192
    assert int(mapping[mapping.index("Rss:") + 1]) == 0


def test_unused_files_make_room_and_expire_but_those_in_use_stay(photos, batches, tmp_path):
    list(in_use := batches(photos()))
    (first,) = kept(tmp_path)
    list(batches(photos(scale=4)))
    gc.collect()
    (second,) = set(kept(tmp_path)) - {first}
    list(batches(photos(scale=1), scratch_budget=first.stat().st_size + second.stat().st_size))
    gc.collect()
    assert first.exists() and not second.exists()
    (third,) = set(kept(tmp_path)) - {first}
    (orphan := first.with_name("killed.temporary")).touch()
    for file in first, third:
        os.utime(file, (0, time.time() - 8 * 24 * 3600))
    list(batches(photos().take(3)))
    assert kept(tmp_path) == [first] and not orphan.exists() and list(in_use)


def test_the_files_are_the_users_alone(photos, batches, tmp_path, caplog):
    list(batches(photos()))
    (file,) = kept(tmp_path)
    assert file.stat().st_mode & 0o777 == 0o600 and file.parent.stat().st_mode & 0o777 == 0o700
    (other := tmp_path / "other").mkdir()
    (target := tmp_path / "target").mkdir()
    scratch.scratch_folder(other).symlink_to(target)
    assert_same(batches(photos(), spill_dir=other), at_once(photos()))
    assert "is a link" in caplog.text and not list(target.iterdir())


@pytest.mark.parametrize("room", ROOMS)
def test_evaluation_is_the_same_in_any_room(room, photos, tmp_path):
    loader = EvaluationBatches(photos(), spill_dir=tmp_path, **ROOMS[room])
    for _ in range(2):
        assert_same(loader, EvaluationBatches(photos(), keep=False))


@pytest.mark.parametrize("room", ["scratch", "nowhere"])
def test_the_next_sample_stands_in_for_a_damaged_one(room, photos, batches, tmp_path, caplog):
    without = SubsetDataset(photos(), [n if n not in (6, 7) else 8 for n in range(COUNT)])
    expected, met = [at_once(without, number) for number in range(2)], []
    for name in "67":
        damage(tmp_path / f"hr/{name}.png")
    loader = batches(photos(), on_damage=met.append, **ROOMS[room])
    for number in range(2):
        assert_same(epoch(loader, number), expected[number])
    assert {error.damaged.name for error in met} == {"6.png", "7.png"}
    assert caplog.text.count("6.png") == caplog.text.count("7.png") == 1
    with pytest.raises(BadFileError, match=r"6\.png"):
        list(EvaluationBatches(photos()))


def test_many_damaged_files_are_not_skipped(photos, batches, tmp_path):
    for n in range(2, 22):
        if n not in PROBES | {4, 20}:
            damage(tmp_path / f"hr/{n}.png")
    with pytest.raises(BadFileError, match="So are 10 other samples"):
        list(batches(photos()))


def test_a_disk_that_fails_is_not_taken_for_damage(photos, batches, tmp_path, monkeypatch):
    expected, loader = at_once(photos()), batches(photos())
    loader.prepare()
    (tmp_path / "hr/5.png").rename(tmp_path / "away")
    with pytest.raises(BadFileError, match=r"5\.png: No such file"):
        list(loader)
    (tmp_path / "away").rename(tmp_path / "hr/5.png")
    with monkeypatch.context() as patch:
        patch.setattr("srforge.files.reader.decoded", failing_disk)
        with pytest.raises(BadFileError, match="Input/output error"):
            list(loader)
    assert_same(loader, expected)


def failing_disk(_):
    raise OSError(errno.EIO, "Input/output error")


def test_an_image_too_small_for_a_patch_is_refused_at_the_start(photos, batches, png):
    png("hr/7.png", (6, 40, 3))
    with pytest.raises(UserError, match=r"^7 is 40×6, too small"):
        batches(photos()).prepare()


def test_a_long_wait_leaves_lines_in_a_log(photos, batches, monkeypatch, capsys):
    batches(photos().take(5)).prepare()
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    batches(photos().take(5)).prepare()
    assert {"Reading headers: 1/24", "Decoding images: 1/5"} < {
        *capsys.readouterr().err.split("\n")
    }
