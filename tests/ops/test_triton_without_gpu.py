import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")


def run(mode):
    command = [sys.executable, "-m", "tests.ops.triton_without_gpu", mode]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


@pytest.mark.skipif(
    triton.__version__.startswith("3.6"), reason="its interpreter needs an older NumPy"
)
def test_kernels_match_their_definitions_in_the_interpreter():
    assert run("interpret") == "interpreted 15 cases"


def test_kernels_compile_for_an_h100():
    assert run("compile") == "compiled _backward _forward _gradient _means _shifted_sums _sums"
