"""Networks, and the base class that lets them read and write the fields of an Entry."""

from srforge.models.bicubic import Bicubic
from srforge.models.compact import Compact
from srforge.models.edsr import EDSR
from srforge.models.fsrcnn import FSRCNN
from srforge.models.gan import GANModel
from srforge.models.model import Model, as_model

__all__ = ["EDSR", "FSRCNN", "Bicubic", "Compact", "GANModel", "Model", "as_model"]
