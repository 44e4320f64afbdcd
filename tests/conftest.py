import getpass
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_scratch_folder(tmp_path_factory):
    """Tests neither add to the user's decoded images nor remove any."""
    with pytest.MonkeyPatch.context() as patch:
        # PyTorch would otherwise compile everything again, into the new folder.
        compiled = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", os.getenv("TORCHINDUCTOR_CACHE_DIR", str(compiled)))
        patch.setenv("TMPDIR", folder := str(tmp_path_factory.mktemp("t")))
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(scope="session")
def sample_data():
    """The folder of third-party images with published scores, which is not distributed."""
    folder = os.environ.get("SRFORGE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SRFORGE_TEST_DATA does not name the sample data")
    return Path(folder).resolve()


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)
