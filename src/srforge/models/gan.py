"""A generator and its discriminator, as one model."""

from collections.abc import Mapping
from typing import Any, Self

from torch import nn

from srforge.data import Entry
from srforge.models.model import Model, as_model


class GANModel(Model):
    """The pair that the adversarial runner trains. Calling it runs the generator alone.

    An `io` block may stand on the generator or on the pair: both bind the generator.
    """

    any_layout = True

    def __init__(self, generator: nn.Module, discriminator: nn.Module) -> None:
        # The binding is the generator's, which `Model.__init__` would replace.
        nn.Module.__init__(self)
        self.generator, self.discriminator = as_model(generator), as_model(discriminator)
        self.binding = self.generator.binding
        self.reach, self.size_multiple = self.generator.reach, self.generator.size_multiple
        # Faster, and a generator outruns its discriminator.
        self.learning_rate = min(self.generator.learning_rate, 2e-4)
        for trait in ("scale", "channels"):
            if hasattr(self.generator, trait):
                setattr(self, trait, getattr(self.generator, trait))

    def set_io(self, io: Mapping[str, Any]) -> Self:
        self.binding = self.generator.set_io(io).binding
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.generator(*args, **kwargs)

    def predicting_part(self) -> Model:
        return self.generator.predicting_part()

    def adversarial_part(self) -> Model:
        return self.discriminator

    def run(self, entry: Entry) -> Entry:
        return self.generator(entry)

    def input_fields(self) -> list[str]:
        return self.generator.input_fields()

    def output_fields(self) -> list[str]:
        return self.generator.output_fields()
