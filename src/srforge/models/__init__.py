"""Networks, and the base class that lets them read and write the fields of an Entry."""

from srforge.models.architecture import Architecture
from srforge.models.gan import GANModel
from srforge.models.model import Model, as_model
from srforge.models.networks.bicubic import Bicubic
from srforge.models.networks.change_unet import ChangeUNet
from srforge.models.networks.compact import Compact
from srforge.models.networks.discriminators import UNetDiscriminatorSN, VGGStyleDiscriminator
from srforge.models.networks.dsen2 import DSen2
from srforge.models.networks.edsr import EDSR
from srforge.models.networks.frame_fusion import FrameFusion
from srforge.models.networks.fsrcnn import FSRCNN
from srforge.models.networks.highresnet import HighResNet
from srforge.models.networks.rrdbnet import RRDBNet
from srforge.models.networks.trmisr import TRMISR
from srforge.models.networks.unet import UNet
from srforge.models.pretrained import Pretrained
from srforge.models.sequential import SequentialModel

__all__ = [
    "EDSR",
    "FSRCNN",
    "TRMISR",
    "Architecture",
    "Bicubic",
    "ChangeUNet",
    "Compact",
    "DSen2",
    "FrameFusion",
    "GANModel",
    "HighResNet",
    "Model",
    "Pretrained",
    "RRDBNet",
    "SequentialModel",
    "UNet",
    "UNetDiscriminatorSN",
    "VGGStyleDiscriminator",
    "as_model",
]
