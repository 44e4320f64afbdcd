import pytest

from srforge.cli import main
from tests.experiment.conftest import project  # noqa: F401


@pytest.fixture
def srforge(capsys):
    """Runs the command in this process, and gives its status, its output and its errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
