"""Hooks that shape gradients."""

import torch

from srforge.errors import check_not_negative, check_positive
from srforge.metrics import MetricEntry
from srforge.training.context import RunnerContext
from srforge.training.hooks.hook import Hook


class GradientClip(Hook):
    """Scales an optimizer's gradients down so that their joint norm is at most `max_norm`."""

    def __init__(self, max_norm: float, norm_type: float = 2.0) -> None:
        check_positive("GradientClip", "max_norm", max_norm)
        self.max_norm, self.norm_type = max_norm, norm_type

    def on_post_backward(self, ctx: RunnerContext) -> None:
        assert ctx.optimizer is not None
        parameters = [p for group in ctx.optimizer.param_groups for p in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, self.max_norm, self.norm_type)


class R1GradientPenalty(Hook):
    """Adds `gamma / 2 · ‖∇D(real)‖²` to the discriminator's loss (Mescheder et al. 2018).

    The squared norm is logged as `R1`. A map of logits is averaged first, as the losses do.
    """

    needs_discriminator = True

    def __init__(self, gamma: float = 10.0) -> None:
        check_not_negative("R1GradientPenalty", "gamma", gamma)
        self.gamma = gamma

    def on_pre_discriminator(self, ctx: RunnerContext) -> None:
        ctx.entry.real_image = ctx.entry.real_image.detach().requires_grad_()

    def on_post_discriminator(self, ctx: RunnerContext) -> None:
        real, logits = ctx.entry.real_image, ctx.entry.real_score
        # Dividing afterwards keeps a half-precision gradient from vanishing on the way.
        (slope,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
        penalty = (slope / logits[0].numel()).square().flatten(1).sum(1)
        ctx.scores["R1"] = MetricEntry(penalty, best_min=True, weight=self.gamma / 2)
