"""How two gloo processes on loopback wait for each other, and how they part."""

import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from srforge.distributed import join, pick_device
from srforge.files import write_image
from srforge.training.signals import sigterm_as_exit
from tests.training.toys import batch, exit_code, scale_trainer, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


def environments():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return [shared | {"GLOO_SOCKET_IFNAME": "lo", "RANK": rank} for rank in "01"]


def as_rank(environment, function, *arguments):
    os.environ.update(environment)
    function(*arguments)


def exit_codes(function, *arguments):
    processes = [start(as_rank, each, function, *arguments) for each in environments()]
    try:
        return [exit_code(process) for process in processes]
    finally:
        for process in processes:
            process.kill()


def gloo_threads():
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return [name for name in names if "gloo" in name]


# In new interpreters, since what matters is what PyTorch imports after the group has started.
SCRIPT = """
from pathlib import Path
import torch
from srforge.distributed import join

def gloo_threads():
    return sum("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))

with join("cpu") as world:
    torch.optim.SGD([torch.ones(1, requires_grad=True)])
    world.gather(world.mean(1, torch.device("cpu")))
    assert gloo_threads()
assert not gloo_threads()
"""


def test_no_thread_of_gloo_is_left_to_abort_a_process_as_it_exits():
    command = [sys.executable, "-c", SCRIPT]
    processes = [subprocess.Popen(command, env=os.environ | each) for each in environments()]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def outlive_the_group():
    with join("cpu"):
        trainer = scale_trainer()
        trainer.train(2, [batch(1)], [batch(1)])
    assert trainer.epoch == 2 and not gloo_threads()


def test_a_trainer_that_outlives_the_group_does_not_keep_its_threads():
    assert exit_codes(outlive_the_group) == [0, 0]


CONFIG = """
model:
  _target: Compact
  params: {scale: 2, channels: 1, features: 4, depth: 1}
  io: {inputs: {image: lr}, outputs: sr}
dataset:
  training: {_target: ImageFolders, params: {folders: {hr: hr}, scale: 2}}
  validation: ${ref:dataset.training}
loss: {_target: L1, io: {inputs: {x: sr, y: hr}}}
validation_metrics: ${ref:loss}
training: {epochs: 1, batch_size: 1}
"""


def run_the_command(folder):
    from srforge.cli import main

    os.chdir(folder)
    assert main(["train", "tiny.yaml"]) == 0 and not gloo_threads()


def test_the_command_leaves_no_thread_of_gloo(tmp_path):
    write_image(tmp_path / "hr" / "a.npy", torch.linspace(0, 1, 256).view(1, 16, 16))
    (tmp_path / "tiny.yaml").write_text(CONFIG)
    assert exit_codes(run_the_command, tmp_path) == [0, 0]


def wait_for_slow_ranks():
    limit = 0.2
    with join("cpu") as world:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=limit))
        assert world.on_main(lambda: time.sleep(3 * limit) or "done") == "done"
        time.sleep(3 * limit * world.rank)
        assert world.gather(world.rank) == [0, 1]
        with mock.patch.object(dist, "broadcast"):
            time.sleep(3 * limit * world.rank)
            arrival = time.monotonic()
            world.broadcast([torch.ones(1)])
            departure = time.monotonic()
        assert departure >= max(world.gather(arrival))
        if world.is_main:  # The limit is in force where it should be.
            with pytest.raises(RuntimeError, match="Timed out"):
                world.mean(1, torch.device("cpu"))
        world.gather(None)


def test_work_that_outlasts_the_limit_of_the_main_group_is_waited_for():
    assert exit_codes(wait_for_slow_ranks) == [0, 0]


def end_while_the_other_waits(number):
    destroy = dist.destroy_process_group

    def as_under_nccl(group=None):
        if group is None or dist.get_backend(group) != "gloo" or group is dist.group.WORLD:
            os._exit(99)  # It would wait for the other rank.
        destroy(group)

    def end():
        if number is None:
            raise SystemExit(7)
        signal.raise_signal(number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.destroy_process_group = as_under_nccl
    try:
        with join("cpu") as world, sigterm_as_exit():
            if number == "error" and world.is_main:
                raise ZeroDivisionError
            world.on_main(end)
    except (ZeroDivisionError, KeyboardInterrupt):
        sys.exit(98 if gloo_threads() or dist.is_initialized() else 7)
    except RuntimeError:
        sys.exit(8)


@pytest.mark.parametrize(
    ("ending", "code"),
    [("error", 7), (None, 7), (signal.SIGINT, 7), (signal.SIGTERM, 143), (9, -9)],
)
def test_a_rank_that_fails_waits_for_no_other_and_ends_their_wait(ending, code):
    assert exit_codes(end_while_the_other_waits, ending) == [code, 8]


def join_a_group_of_the_program():
    dist.init_process_group("gloo")
    for _ in range(2):
        with join("cpu") as world, join("cpu"):
            assert world.gather(world.rank) == [0, 1]
    assert world.gather(world.rank) == [0, 1]
    dist.destroy_process_group()


def test_a_group_that_the_program_started_is_used_and_left_running():
    assert exit_codes(join_a_group_of_the_program) == [0, 0]


def test_auto_is_the_cpu_on_apple_silicon_and_mps_can_be_named(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert [pick_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]
