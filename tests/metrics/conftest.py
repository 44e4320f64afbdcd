import pytest
import torch
from safetensors.torch import save_file


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """Files of seeded, untrained networks, by torchvision's name. VGG-19 has only its start."""
    models = pytest.importorskip("torchvision.models")
    folder, files = tmp_path_factory.mktemp("backbones"), {}
    for network, depth in (("alexnet", 13), ("squeezenet1_1", 13), ("vgg19", 7), ("vgg16", 30)):
        with torch.device("meta"):
            layers = models.get_model(network).features[:depth]
        generator = torch.Generator().manual_seed(0)
        state = {
            f"features.{name}": torch.randn(tensor.shape, generator=generator)
            * ((2 / tensor[0].numel()) ** 0.5 if tensor.ndim > 1 else 0.05)
            for name, tensor in layers.state_dict().items()
        }
        files[network] = folder / f"{network}.safetensors"
        save_file(state, files[network])
    return files


@pytest.fixture(scope="session")
def vgg16():
    """The repository of the real VGG-16 weights."""
    hub, repository = pytest.importorskip("huggingface_hub"), "timm/vgg16.tv_in1k"
    try:
        hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")
    return repository
