import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from srforge.errors import BadFileError
from srforge.files.overwrite import (
    RECORD,
    InputFiles,
    OverwriteError,
    refuse_overwriting,
    writing_result,
)


def write(path, text="result", overwrite=False):
    with writing_result(path, overwrite) as temporary:
        temporary.write_text(text)


def test_a_change_of_the_same_size_and_time_makes_a_result_foreign(tmp_path):
    write(path := tmp_path / "new/a\n é.csv")
    write(path, "second")
    before = path.stat()
    path.write_text("edited")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(OverwriteError):
        write(path)
    assert path.read_text() == "edited"


def test_the_record_moves_with_its_folder_and_survives_damage(tmp_path):
    write(tmp_path / "old/a")
    with (tmp_path / "old" / RECORD).open("ab") as record:
        record.write(b'\xff\0["torn')
    write(tmp_path / "old/b")
    folder = (tmp_path / "old").rename(tmp_path / "new")
    refuse_overwriting([folder / "a", folder / "b"], False)
    assert str(tmp_path).encode() not in (folder / RECORD).read_bytes()


def test_an_interruption_leaves_the_earlier_result_ours(tmp_path, monkeypatch):
    write(tmp_path / "a")
    monkeypatch.setattr(Path, "replace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write(tmp_path / "a", "second")
    refuse_overwriting([tmp_path / "a"], False)


def test_a_record_that_is_a_link_is_not_written_through(tmp_path):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / RECORD).symlink_to("mine")
    write(tmp_path / "a")
    assert [(tmp_path / name).read_text() for name in ("a", "mine")] == ["result", "mine"]


def test_writers_share_a_record_which_is_then_read_once(tmp_path, monkeypatch):
    paths = [tmp_path / str(number) for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, paths))
    reads, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path) or read_bytes(path))
    for path in paths:
        write(path, "second")
    assert len(reads) == 1


def test_a_folder_is_never_replaced_and_failures_name_the_result(tmp_path):
    with pytest.raises(BadFileError, match="is a folder"):
        write(tmp_path, overwrite=True)
    write(tmp_path / "a")
    with pytest.raises(BadFileError, match=r"Cannot write .*b\.csv"):
        write(tmp_path / "a/b.csv")


def test_an_input_is_known_under_any_name(tmp_path):
    for name in "input", "other":
        (tmp_path / name).write_text("same")
    (tmp_path / "link").hardlink_to(tmp_path / "input")
    inputs = InputFiles([tmp_path / "input", tmp_path / "absent"])
    for name in "other", "absent":
        inputs.refuse(tmp_path / name)
    with pytest.raises(BadFileError, match="link is an input"):
        inputs.refuse(tmp_path / "link")
