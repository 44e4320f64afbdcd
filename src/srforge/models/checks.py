"""What the built-in networks require of their options and inputs."""

from torch import Tensor

from srforge.data.growth import MAX_CHANNELS, MAX_SCALE
from srforge.errors import BadTypeError, BadValueError, check_whole

MAX_LAYERS = 1024
_LIMITS = {"scale": MAX_SCALE, "depth": MAX_LAYERS, "blocks": MAX_LAYERS}


def check_sizes(owner: str, minimum: int = 1, **options: int) -> None:
    """Refuse a scale, a count of layers or a count of channels that is outside its limits."""
    for option, value in options.items():
        check_whole(owner, option, value, minimum, _LIMITS.get(option, MAX_CHANNELS))


def check_images(model: object, images: object, channels: int | None, axes: str = "BCHW") -> None:
    """Refuse anything but a batch of floating-point images with the model's channel count."""
    if not isinstance(images, Tensor) or images.ndim != len(axes) or not images.is_floating_point():
        found = type(images).__name__
        if isinstance(images, Tensor):
            found = f"{images.dtype} {list(images.shape)}"
        raise BadTypeError(
            f"{type(model).__name__} takes a floating-point batch [{', '.join(axes)}], not {found}."
        ).at(model, "io.inputs")
    if channels is not None and images.shape[1] != channels:
        raise BadValueError(
            f"{type(model).__name__} was built for {channels} channel(s), but its input has "
            f"{images.shape[1]}. Build it with channels: {images.shape[1]}, or give it such "
            f"images (for photographs, channels: {channels} on the dataset)."
        ).at(model, "params.channels")
