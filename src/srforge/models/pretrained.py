"""Networks that others have trained, recognised from their weights by spandrel."""

from pathlib import Path
from typing import Any

from srforge.errors import BadFileError, require
from srforge.files.weights import WeightLimit, read_any
from srforge.models.model import suitable_rate
from srforge.models.spandrel_model import SpandrelModel, recognised


class Pretrained(SpandrelModel):
    """A checkpoint of SwinIR, HAT, Real-ESRGAN or another known network, to run or fine-tune.

    Only tensors and plain values are read from the file. Images of any size are padded to what
    the network needs, and the result is cropped. It is not clipped, so that gradients flow.

    Args:
        path: A `.safetensors`, `.pth`, `.pt` or `.ckpt` file, or a model file that was saved from
            a `Pretrained`, which needs nothing of the first checkpoint.
        prefix: Use only the weights whose names start with this, for a file of several networks.
    """

    built_from_weights = True  # So a model file stands in for its `path`, with a `prefix`.

    def __init__(self, path: str | Path, prefix: str = "") -> None:
        super().__init__()
        descriptor = _recognise(Path(path), prefix)
        self._adopt(descriptor.model, descriptor)
        self.learning_rate = suitable_rate(self.parameters(), fine_tuning=True)


def _recognise(path: Path, prefix: str) -> Any:
    spandrel = require("spandrel", "Pretrained")
    if not path.is_file():
        raise BadFileError(f"The checkpoint {path} is not a file.").at(None, "params.path")
    try:
        # spandrel's own reader is not used, since it runs TorchScript.
        found = spandrel.canonicalize_state_dict(read_any(path))
    except BadFileError as error:
        raise error.at(None, "params.path") from error.__cause__
    except AttributeError:  # A key that is no text.
        found = {}
    weights = {
        str(k).removeprefix(prefix): v for k, v in found.items() if str(k).startswith(prefix)
    }
    if all(name.startswith("network.") for name in weights):
        weights = {name.removeprefix("network."): value for name, value in weights.items()}
    try:
        with WeightLimit(path).enforced():
            return recognised(weights)
    except BadFileError as error:
        raise BadFileError(f"The checkpoint {path} {error}").at(None, "params.path") from error
