"""One of two gloo processes is signalled, or fails to read, and both stop at the same step."""

import shutil
import signal
import sys

import pytest
import torch

from srforge.data import Entry
from srforge.dataset import TrainingBatches
from srforge.distributed import World, join
from srforge.tracking import read_history
from srforge.training import Hook, read_checkpoint
from tests.distributed.test_leaving import exit_codes
from tests.training.toys import Noisy, Send, Steps, assert_same_run, train_everything

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


class Drift(Hook):
    """Lets each process's own running statistics reach the weights."""

    def on_pre_step(self, ctx):
        ctx.entry.lr = ctx.entry.lr + next(ctx.model.buffers()).mean()


def train(folder, kind, *hooks, spoilt=False, **saving):
    class Spoil(Hook):
        def on_post_step(self, ctx):
            if spoilt and (ctx.epoch, ctx.batch_index) == (1, 1):
                dataset.samples = [{}] * len(dataset)

    world = World.current()
    dataset = Noisy(20)
    loader = TrainingBatches(dataset, 1, rank=world.rank, world_size=world.size)
    if kind == "loader":
        dataset = Noisy(10, seed=world.rank)
        loader = torch.utils.data.DataLoader(dataset, shuffle=True, collate_fn=Entry.collate)
    hooks = [Drift(), Spoil(), *hooks]
    train_everything(folder, 2, hooks, True, rank=world.rank, loader=loader, **saving)


def stop_in_every_way(folder, kind):
    with join("cpu") as world:
        train(folder / "whole", kind, whole := Steps())
        run, steps = folder / "broken", Steps()
        validating = {"point": "on_post_step", "training": False}
        # `TrainingBatches` are read, and votes cast, a step ahead.
        late = 2 * (kind == "batches")
        for rank, send, last in [
            (1, Send(signal.SIGTERM, batch=0), (0, 1 + late)),
            (0, Send(signal.SIGUSR1, batch=5), (0, 5 + late)),
            (1, Send(signal.SIGTERM, **validating), (0, 9)),
        ]:
            with pytest.raises(SystemExit) as ended:
                train(run, kind, steps, *[send] * (rank == world.rank))
            assert ended.value.code == 128 + send.numbers[0] and steps.taken[-1] == last
        with pytest.raises(Exception, match="lr" if world.rank else "Process 1 got no batch"):
            train(run, kind, steps, spoilt=world.rank == 1)
        assert steps.taken[-1] == (1, 1 + late)
        world.on_main(lambda: shutil.copytree(run, folder / "stopped"))
        train(run, kind, steps, checkpoint_minutes=0, snapshot_every=1)
        assert steps.taken == whole.taken
        world.gather(None)
    assert_same_run(run, folder / "whole")


@pytest.mark.parametrize("kind", ["batches", "loader"])
def test_both_stop_together_and_resume_exactly_or_as_one(tmp_path, kind):
    assert exit_codes(stop_in_every_way, tmp_path, kind) == [0, 0]
    run = tmp_path / "stopped"
    assert len(read_checkpoint(run / "checkpoint_last.pth")["progress"]["processes"]) == 2

    class Count(Steps):
        def on_epoch_end(self, ctx):
            self.scored = ctx.epoch_scores.size if ctx.training else self.scored

    train(run, kind, count := Count())
    # Alone, an epoch of `TrainingBatches` is twice as long, and as far through.
    first, scored = (9, 20) if kind == "batches" else (3, 12)
    assert (count.taken[0], count.scored) == ((1, first), scored)
    assert len(read_history(run)) == 2
