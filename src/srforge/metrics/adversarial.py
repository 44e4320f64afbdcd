"""The losses of a GAN. Their inputs are a discriminator's logits, `[B, ...]`."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from srforge.errors import BadValueError
from srforge.metrics.core.metric import Metric
from srforge.ops.masking import per_sample


class _RealAndFake(Metric):
    best_min = True

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        inputs = super()._fit_inputs(inputs)
        real, fake = inputs["real_score"], inputs["fake_score"]
        if real.shape[:1] != fake.shape[:1]:
            raise BadValueError(
                f"{self.name} needs as many real as fake samples, but real_score is "
                f"{list(real.shape)} and fake_score is {list(fake.shape)}."
            ).at(self, "io")
        return inputs


class GANDiscriminatorLoss(_RealAndFake):
    """`(softplus(−real) + softplus(fake)) / 2` (Goodfellow et al. 2014)."""

    def calculate_score(self, real_score: Tensor, fake_score: Tensor) -> Tensor:
        return _separation(real_score, fake_score)


class GANGeneratorLoss(Metric):
    """`softplus(−fake)`: the non-saturating loss (Goodfellow et al. 2014).

    >>> GANGeneratorLoss()(fake_score=torch.zeros(1, 1))["GANGeneratorLoss"].raw
    tensor([0.6931])
    """

    best_min = True

    def calculate_score(self, fake_score: Tensor) -> Tensor:
        return _mean_softplus(-fake_score)


class RaGANDiscriminatorLoss(_RealAndFake):
    """The relativistic average loss (Jolicoeur-Martineau 2019), for the discriminator.

    `(softplus(mean(fake) − real) + softplus(fake − mean(real))) / 2`, with means over the batch.
    """

    def calculate_score(self, real_score: Tensor, fake_score: Tensor) -> Tensor:
        return _separation(real_score - fake_score.mean(), fake_score - real_score.mean())


class RaGANGeneratorLoss(_RealAndFake):
    """The relativistic average loss for the generator: real and fake change places."""

    def calculate_score(self, real_score: Tensor, fake_score: Tensor) -> Tensor:
        return _separation(fake_score - real_score.mean(), real_score - fake_score.mean())


def _separation(should_rise: Tensor, should_fall: Tensor) -> Tensor:
    return (_mean_softplus(-should_rise) + _mean_softplus(should_fall)) / 2


def _mean_softplus(logits: Tensor) -> Tensor:
    return per_sample(softplus(logits)).mean(1)
