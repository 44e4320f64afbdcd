"""Networks, and the base class that lets them read and write the fields of an Entry."""

from srforge.models.bicubic import Bicubic
from srforge.models.change_unet import ChangeUNet
from srforge.models.compact import Compact
from srforge.models.discriminators import UNetDiscriminatorSN, VGGStyleDiscriminator
from srforge.models.dsen2 import DSen2
from srforge.models.edsr import EDSR
from srforge.models.fsrcnn import FSRCNN
from srforge.models.gan import GANModel
from srforge.models.highresnet import HighResNet
from srforge.models.model import Model, as_model
from srforge.models.pretrained import Pretrained
from srforge.models.rrdbnet import RRDBNet
from srforge.models.sequential import SequentialModel

__all__ = [
    "EDSR",
    "FSRCNN",
    "Bicubic",
    "ChangeUNet",
    "Compact",
    "DSen2",
    "GANModel",
    "HighResNet",
    "Model",
    "Pretrained",
    "RRDBNet",
    "SequentialModel",
    "UNetDiscriminatorSN",
    "VGGStyleDiscriminator",
    "as_model",
]
