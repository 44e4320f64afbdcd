"""`Hook`: code that runs at named points of training."""

from collections.abc import Iterable
from typing import Any

from srforge.errors import BadTypeError, did_you_mean
from srforge.training.context import RunnerContext, TrainerContext


class Hook:
    """Override the points that you need. Hooks run in every process.

    A hook given to the trainer is called by both runners as well; `ctx.training` tells which.

    Set `replayable = True` on a class whose work in a step is the same tensor operations every
    time. Without it, a hook that acts in a step keeps that step out of a CUDA graph.
    """

    needs_discriminator = False

    def on_training_began(self, ctx: TrainerContext) -> None:
        """Before the first epoch of this call, after any checkpoint has been restored."""

    def on_trainer_epoch_finished(self, ctx: TrainerContext) -> None:
        """After an epoch's training and validation, and before it is saved."""

    def on_training_ended(self, ctx: TrainerContext) -> None:
        """After the last epoch, or an early stop."""

    def on_epoch_start(self, ctx: RunnerContext) -> None:
        """Before a runner's first batch."""

    def on_pre_step(self, ctx: RunnerContext) -> None:
        """A training batch is on its device, as `ctx.entry`, which may be changed or replaced."""

    def on_post_forward(self, ctx: RunnerContext) -> None:
        """A training batch is scored. A `MetricEntry` put into `ctx.scores` is trained on."""

    def on_pre_discriminator(self, ctx: RunnerContext) -> None:
        """The discriminator is about to judge `real_image` and `fake_image` for its own update."""

    def on_post_discriminator(self, ctx: RunnerContext) -> None:
        """The discriminator is scored. A `MetricEntry` put into `ctx.scores` trains it."""

    def on_post_backward(self, ctx: RunnerContext) -> None:
        """The gradients of `ctx.optimizer` are complete and unscaled, and it is about to step."""

    def on_post_step(self, ctx: RunnerContext) -> None:
        """The weights have been updated, or a validation batch has been scored."""

    def on_epoch_end(self, ctx: RunnerContext) -> None:
        """After a runner's last batch."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs: tensors, numbers and text, in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


POINTS = tuple(name for name in vars(Hook) if name.startswith("on_"))
STEP_POINTS = tuple(point for point in POINTS if "epoch" not in point and "training" not in point)


def overrides(hook: Hook, point: str) -> bool:
    return getattr(getattr(hook, point), "__func__", None) is not getattr(Hook, point)


def checked_hooks(hooks: Hook | Iterable[Hook] | None) -> list[Hook]:
    """The hooks as a list. A method that looks like a misspelt point is refused."""
    listed = list(hooks) if isinstance(hooks, Iterable) else [] if hooks is None else [hooks]
    for hook in listed:
        if not isinstance(hook, Hook):
            raise BadTypeError(
                f"{hook!r} is not a hook. Give an instance of a subclass of srforge.training.Hook."
            ).at(None, "params.hooks")
        for name in dir(hook):
            if name.startswith("on_") and name not in POINTS and callable(getattr(hook, name)):
                raise BadTypeError(
                    f"{type(hook).__name__}.{name} would never be called."
                    f"{did_you_mean(name, POINTS)} The points are {', '.join(POINTS)}."
                ).at(hook, "_target")
    return listed


class Hooks:
    """Calls, in order and once each, the hooks that override a point."""

    def __init__(self, hooks: Iterable[Hook] = ()) -> None:
        self.all = list({id(hook): hook for hook in hooks}.values())
        self._methods = {
            point: [getattr(hook, point) for hook in self.all if overrides(hook, point)]
            for point in POINTS
        }

    def __call__(self, point: str, ctx: RunnerContext | TrainerContext) -> None:
        for method in self._methods[point]:
            method(ctx)

    def acting_in_steps(self) -> list[Hook]:
        return [hook for hook in self.all if any(overrides(hook, point) for point in STEP_POINTS)]

    def state_dict(self) -> dict[str, Any]:
        return {key: hook.state_dict() for key, hook in self._by_key().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, hook in self._by_key().items():
            if key in state:
                hook.load_state_dict(state[key])

    def _by_key(self) -> dict[str, Hook]:
        # By class, so that adding or removing a hook does not shift the state of the others.
        names = [type(hook).__name__ for hook in self.all]
        return {f"{n}.{names[:i].count(n)}": self.all[i] for i, n in enumerate(names)}
