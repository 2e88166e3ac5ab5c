"""Fetching and loading a pretrained ResNet."""

import sys
from functools import cache
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from support.base.files import cache_folder, rename
from support.base.messages import UserError, say

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def read_resnet(path: Path) -> nn.Sequential:
    """A torchvision ResNet of whichever depth the file has, without pooling and classifier."""
    import torchvision  # here, as it takes a second to import

    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
        blocks = len({key.split(".")[1] for key in weights if key.startswith("layer3.")})
        depth = {2: 18, 6: 50 if "layer1.0.conv3.weight" in weights else 34, 23: 101, 36: 152}
        resnet = torchvision.models.get_model(f"resnet{depth[blocks]}")
        resnet.fc = nn.Identity()
        resnet.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
    except Exception:  # a damaged file can fail in any of the ways that unpickling can
        raise UserError(
            f"{path} is damaged or holds no torchvision ResNet. Delete it and fetch it again."
        ) from None
    return nn.Sequential(*list(resnet.children())[:-2]).eval().requires_grad_(False)


def fetch_resnet(name: str) -> Path:
    """torchvision's ImageNet weights, from its own address or else from huggingface.co."""
    from torchvision.models import get_model_weights

    url = get_model_weights(name)["IMAGENET1K_V1"].url
    mirror = f"https://huggingface.co/timm/{name}.tv_in1k/resolve/main/pytorch_model.bin"
    path = cache_folder("models") / f"{name}.pt"
    for place in (path, Path(torch.hub.get_dir(), "checkpoints", Path(url).name)):
        if place.exists():
            return place
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    for address in (url, mirror):
        say(f"Fetching {address}")
        with TemporaryDirectory(dir=path.parent) as scratch:
            download = Path(scratch, path.name)
            try:
                torch.hub.download_url_to_file(address, str(download), progress=sys.stderr.isatty())
                read_resnet(download)  # torch.hub does not notice a download that was cut short
                rename(download, path)
                return path
            except (OSError, HTTPException, UserError) as error:
                failures.append(str(error))
    raise UserError(
        f"Cannot fetch {name} ({'; '.join(failures)}). Run `curl -Lo {name}.pt {url}` "
        f"where that works and give --resnet {name}.pt, or choose another --resnet."
    )


@cache
def load_resnet(name: str, device: torch.device = torch.device("cpu")) -> nn.Sequential:
    """A frozen ImageNet ResNet up to its last convolutional map, by name or from a file."""
    if name not in RESNETS and not Path(name).is_file():
        names = ", ".join(RESNETS)
        raise UserError(f"{name} is no ResNet. Give --resnet a file or one of {names}.")
    return read_resnet(fetch_resnet(name) if name in RESNETS else Path(name)).to(device)
