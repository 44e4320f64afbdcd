"""spandrel's networks by name, to train from scratch."""

import copy
import functools
import inspect
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

import yaml
from torch import nn

from srforge.data.growth import MAX_CHANNELS
from srforge.errors import BadValueError, UserError, did_you_mean, is_out_of_memory, one_of, require
from srforge.models.checks import check_sizes
from srforge.models.spandrel_model import SpandrelModel, published_weights

_ALIASES = {
    **dict.fromkeys(["compact", "srvggnet", "srvggnetcompact", "realesrgancompact"], "srvgg"),
    **dict.fromkeys(["realesrgan", "rrdbnet"], "esrgan"),
    "kbnet": "kbnet_s",
}
_LONGEST_LIST = 64
# These cost memory or time out of all proportion to their weights. Other numbers are like widths.
_LIMITS = {
    **dict.fromkeys(["window_size", "win_size", "split_size", "split_size_0", "split_size_1"], 32),
    **dict.fromkeys(["heads", "num_head", "num_heads", "num_heads_window", "num_heads_stripe"], 32),
    **dict.fromkeys(["stripe_groups", "anchor_window_down_factor"], 16),
    **dict.fromkeys(["stripe_size", "patch_size", "sparse_dilations"], 64),
    **dict.fromkeys(["recursive", "shuffle_factor", "start_unshuffle"], 8),
    **dict.fromkeys(["input_resolution", "img_size"], 256),
    **dict.fromkeys(["category_size", "out_size"], 1024),
    "overlap_ratio": 1,
}


class Architecture(SpandrelModel):
    """One of spandrel's networks with fresh weights: SwinIR, HAT, DAT, SPAN and some forty more.

    Args:
        name: The network, such as `span`.
        scale: The factor of enlargement. A network that has only one needs none.
        channels: Channels of the input and of the output, if not 3.
        preset: One of its sizes, such as `light`. By default the paper's main one.
        **options: Options of the network's own class, which replace the preset's.
    """

    def __init__(
        self,
        name: str,
        scale: int | None = None,
        channels: int = 3,
        preset: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        name, entry = _look_up(name)
        presets = entry.get("presets", {"base": {}})
        preset = next(iter(presets)) if preset is None else str(preset).lower()
        one_of(name, "preset", preset, presets)
        scale = _settled_scale(name, entry, scale, options.pop(entry.get("scale", ""), None))
        family, _, kind = entry["network"].format(scale=scale).partition(".")
        module = require(f"spandrel.architectures.{family}", "Architecture")
        build, loader = getattr(module, kind), getattr(module, f"{family}Arch")()
        _check_options(name, build, options)
        for option, words in entry.get("words", {}).items():
            one_of(name, option, options.get(option, words[0]), words)
        options = copy.deepcopy(entry.get("options", {}) | presets[preset] | options)
        unshuffle = options.get(entry.get("unshuffle")) or 1
        options = _channel_options(name, entry, channels, unshuffle) | options
        if option := entry.get("scale"):
            inner = scale * unshuffle
            # IPT has a tail for each of a list of scales.
            listed = isinstance(inspect.signature(build).parameters[option].default, list)
            options[option] = [inner] if listed else inner
        network = _built(name, build, options)
        widths = [options[each] for each in entry.get("channels", ())] or [channels]
        if "stacked" in entry:
            widths[0] //= unshuffle**2
        self._adopt(network, _described(network, loader, scale, widths, "wrapped" in entry))
        if self.scale != scale:
            raise _bad("scale", f"With these options {name} enlarges by {self.scale}, not {scale}.")


@functools.cache
def architectures() -> dict[str, Any]:
    """The table in `architectures.yaml`."""
    return yaml.safe_load(resources.files(__package__).joinpath("architectures.yaml").read_bytes())


def _look_up(name: str) -> tuple[str, Mapping[str, Any]]:
    name = re.sub(r"[-_ ]", "", str(name).lower())
    name = ({known.replace("_", ""): known for known in architectures()} | _ALIASES).get(name, name)
    if name == "lama":
        raise _bad("name", "lama needs a mask as well as an image. Choose another network.")
    one_of("Architecture", "name", name, architectures())
    return name, architectures()[name]


def _settled_scale(name: str, entry: Mapping[str, Any], scale: Any, own: Any) -> int:
    """The scale, which may have been given under the network's `own` name for it."""
    if None not in (scale, own) and scale != own:
        raise _bad("scale", f"scale is {scale}, but {entry['scale']} is {own}. Give only scale.")
    scales = entry.get("scales", [] if "scale" in entry else [1])
    given = [each for each in (scale, own) if each is not None]
    if not given and len(scales) != 1:
        raise _bad("scale", f"{name} needs a scale, such as scale: 4. Add it.")
    scale = (given or scales)[0]
    check_sizes(name, scale=scale)
    one_of(name, "scale", scale, scales or [scale])
    return scale


def _channel_options(
    name: str, entry: Mapping[str, Any], channels: int, unshuffle: int
) -> dict[str, Any]:
    check_sizes(name, channels=channels)
    options = dict.fromkeys(entry.get("channels", ()), channels)
    if not options:
        one_of(name, "channels", channels, [3])
    if option := entry.get("stacked"):
        options[option] *= unshuffle**2
    if entry.get("noise_map"):
        options[entry["channels"][0]] += 1
    return options if channels == 3 else options | entry.get("not_rgb", {})


def _check_options(name: str, build: type, options: Mapping[str, Any]) -> None:
    """Only plain values within the limits reach the network, since anyone may have chosen them."""
    parameters = inspect.signature(build).parameters.values()
    known = {
        p.name: p.default for p in parameters if p.default is p.empty or not callable(p.default)
    }
    for option, value in options.items():
        if option not in known:
            hint, accepted = did_you_mean(option, [*known, "preset"]), ", ".join(known)
            raise _bad(option, f"{name} has no option {option!r}.{hint} It takes: {accepted}.")
        default, limit = known[option], _LIMITS.get(option, MAX_CHANNELS)
        if isinstance(default, bool | int | float) and isinstance(value, str):
            raise _bad(option, f"The {option} of {name} is a value like {default}, not {value!r}.")
        parts = list(value.values()) if isinstance(value, dict) else value
        parts = parts if isinstance(parts, list | tuple) else [parts]
        if len(parts) > _LONGEST_LIST or not all(_is_within(part, limit) for part in parts):
            raise _bad(
                option,
                f"The {option} of {name} must be a word, a number from 0 to {limit}, or a list of "
                f"at most {_LONGEST_LIST} of those, not {str(value)[:100]}.",
            )


def _is_within(value: object, limit: int) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_LIST
    return value is None or (isinstance(value, int | float) and 0 <= value <= limit)


def _built(name: str, build: type, options: Mapping[str, Any]) -> nn.Module:
    shown = ", ".join(f"{option}: {value}" for option, value in options.items())
    try:
        network = build(**options)
    except Exception as error:  # Each constructor fails in its own way.
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise BadValueError(
            f"{name} cannot be built ({type(error).__name__}: {error}). Your options and the "
            f"preset's must fit each other. Together they are {shown}."
        ).at(None, "params") from error
    # An empty layer cannot run, and levels of them pad an image hugely without any weights.
    if empty := [key for key, weight in network.named_parameters() if not weight.numel()]:
        raise BadValueError(
            f"{name} has no channels in {empty[0]}. Make it wider, or lower the option that "
            f"divides its width there. Its options are {shown}."
        ).at(None, "params")
    return network


def _described(
    network: nn.Module, loader: Any, scale: int, channels: list[int], wrapped: bool
) -> Any:
    """What spandrel says of these weights, or cautious traits if it cannot load their options."""
    from spandrel import ImageModelDescriptor, SizeRequirements

    try:
        return loader.load(published_weights(network))
    except Exception as error:  # Each architecture's loader fails in its own way.
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        if wrapped:
            raise BadValueError(
                f"{loader.name} needs steps around it that spandrel supplies, and spandrel cannot "
                "load it with these options. Stay closer to its defaults."
            ).at(None, "params") from error
    return ImageModelDescriptor(
        network,
        network.state_dict(),
        loader,
        purpose="SR",
        tags=[],
        supports_half=False,
        supports_bfloat16=True,
        scale=scale,
        input_channels=channels[0],
        output_channels=channels[-1],
        size_requirements=SizeRequirements(multiple_of=16),
    )


def _bad(option: str, message: str) -> BadValueError:
    return BadValueError(message).at(None, f"params.{option}")
