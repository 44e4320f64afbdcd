"""Two processes share `predict`, `score` and `test`, and give what one would."""

import io
import json
import os
import socket
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch

from srforge import files
from srforge.cli import main
from srforge.distributed import join
from srforge.evaluation.scoring.scorer import Scorer
from srforge.evaluation.scoring.trial import Trial
from srforge.inference.result_file import ResultFile
from tests.training.toys import exit_code, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")

POOLED = "{_target: PSNR, params: {aggregate: micro, name: pooled}}"
SCORE = ["score", "--target", "../hr", "--protocol", "rgb", "--json"]
COMMANDS = {
    "predict": ["predict", "bicubic", "../lr", "out", "--scale", "2"],
    "score": [*SCORE, "out", "--metrics", POOLED],
    "test": ["test", "bicubic", "--on", "set=../hr", "--scale", "2", "--json", "--device", "cpu"],
    "bad file": ["predict", "bicubic", "../bad", "rest", "--scale", "2"],
    "bad score": ["score", "../bad", "--target", "../lr"],
}
WORK = {"predict": (ResultFile, "add"), "score": (Scorer, "score"), "test": (Trial, "predictions")}


def run_commands():
    found = {}
    for name, command in COMMANDS.items():
        kind, method = WORK.get(name, WORK["predict"])
        with (
            mock.patch.object(kind, method, autospec=True, side_effect=vars(kind)[method]) as work,
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as err,
        ):
            status = main(command)
        found[name] = [status, out.getvalue(), err.getvalue(), work.call_count]
    return found


def run_rank(rank, port, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(folder)
    with join("cpu"):
        Path(f"{rank}.json").write_text(json.dumps(run_commands()))


def test_each_does_a_share_and_the_first_gives_the_result_of_one(tmp_path, monkeypatch):
    for index in range(5):
        dtype = torch.uint16 if index == 1 else torch.uint8  # Only the second rank meets it.
        for folder, side in ("lr", 12 + index), ("bad", 12 + index), ("hr", 24 + 2 * index):
            pixels = files.to_stored(torch.rand(3, side, side), dtype)
            files.write_image(tmp_path / folder / f"{index}.png", pixels)
    (tmp_path / "bad/3.png").write_bytes((tmp_path / "bad/3.png").read_bytes()[:-40])
    for folder in "one", "two":
        (tmp_path / folder).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [start(run_rank, rank, port, tmp_path / "two") for rank in range(2)]
    try:
        monkeypatch.chdir(tmp_path / "one")
        alone = run_commands()
        assert [exit_code(process, timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (json.loads((tmp_path / f"two/{rank}.json").read_text()) for rank in range(2))
    assert [each[0] for each in alone.values()] == [0, 0, 0, 2, 2]
    for name in COMMANDS:
        assert first[name][:3] == alone[name][:3]
        assert second[name][:2] == [alone[name][0], ""]
    for name in WORK:
        assert (first[name][3], second[name][3]) == (3, 2)
    for path in (*Path("out").glob("*.png"), *Path("rest").glob("*.png")):
        assert path.read_bytes() == (tmp_path / "two" / path).read_bytes()
