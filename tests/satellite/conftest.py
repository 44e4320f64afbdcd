import pytest

from tests.cli.conftest import srforge  # noqa: F401


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
