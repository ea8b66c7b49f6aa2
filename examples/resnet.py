"""Say what is in a picture, with a pretrained ResNet-18 written with tt.nn.

    python examples/resnet.py photo.jpg

It starts an embedded server, unless TELETENSOR_URL names another.
"""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from tqdm import tqdm

import teletensor as tt
from teletensor import nn
from teletensor.nn import functional

MODEL = "timm/resnet18.a1_in1k"
FILES = ["config.json", "model.safetensors"]
# timm's configs do not name the ImageNet classes, and this model's does.
LABELS = "microsoft/resnet-50"


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = (
            nn.Identity()
            if (stride, inputs) == (1, outputs)
            else nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        )

    def forward(self, x: tt.Tensor) -> tt.Tensor:
        hidden = functional.relu(self.bn1(self.conv1(x)))
        return functional.relu(self.downsample(x) + self.bn2(self.conv2(hidden)))


class ResNet18(nn.Module):
    """The parameter names are those of timm and torchvision."""

    def __init__(self, classes: int = 1000) -> None:
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512))
        self.fc = nn.Linear(512, classes)

    def forward(self, x: tt.Tensor) -> tt.Tensor:
        x = functional.max_pool2d(functional.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = layer(x)
        logits: tt.Tensor = self.fc(x.mean((2, 3)))
        return logits


def folder_of(name: str, files: list[str]) -> Path:
    """`name` is a folder, or a name on the Hugging Face Hub."""
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise ValueError(f"{name} has no {', '.join(missing)}")
    return folder


def load(name: str = MODEL) -> tuple[ResNet18, dict[str, Any]]:
    """A model in eval mode, and its config."""
    folder = folder_of(name, FILES)
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("architecture") != "resnet18":
        raise ValueError(f"{name} is not timm's resnet18, which is all that this example implements")
    model = ResNet18(config["num_classes"])
    model.load_state_dict(tt.load(folder / "model.safetensors"))
    return model.eval(), config


def labels_of(config: Mapping[str, Any]) -> list[str]:
    if "label_names" in config:
        return list(config["label_names"])
    if config["num_classes"] != 1000:
        return [f"class {number}" for number in range(config["num_classes"])]
    names = json.loads((folder_of(LABELS, ["config.json"]) / "config.json").read_bytes())["id2label"]
    return [names[str(number)] for number in range(1000)]


def read_image(path: Path) -> Image.Image:
    """The picture in RGB as a viewer shows it: upright, and on white where it is transparent."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):
        # Pillow's own conversion would clip all but the darkest grays to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def preprocess(image: Image.Image, config: Mapping[str, Any]) -> NDArray[np.float32]:
    """The middle of the picture, resized and normalized as the config says, with the channels first."""
    settings = config["pretrained_cfg"]
    _, height, width = settings["input_size"]
    scale = min(image.width / width, image.height / height) * min(settings["crop_pct"], 1)
    left, top = max(image.width - width * scale, 0) / 2, max(image.height - height * scale, 0) / 2
    middle = (left, top, image.width - left, image.height - top)
    pixels = np.asarray(image.resize((width, height), Image.Resampling[settings["interpolation"].upper()], middle))
    return np.asarray((pixels / 255 - settings["mean"]) / settings["std"], np.float32).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the likeliest classes of each picture.")
    parser.add_argument("images", nargs="+", type=Path, metavar="image", help="a JPEG, PNG or other picture file")
    parser.add_argument("--top", type=int, default=5, help="how many classes to print (%(default)s)")
    parser.add_argument("--model", default=MODEL, help="a folder or a name on the Hugging Face Hub (%(default)s)")
    arguments = parser.parse_args()
    if arguments.top < 1:
        parser.error(f"--top must be at least 1, not {arguments.top}")

    with tt.connect(), tt.no_grad():
        try:
            model, config = load(arguments.model)
            labels = labels_of(config)
        except (OSError, ValueError, tt.TeletensorError) as error:
            parser.error(f"cannot load the model: {error}")
        failed = False
        for path in tqdm(arguments.images, unit="image", leave=False, disable=None):
            try:
                image = read_image(path)
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                tqdm.write(f"error: cannot read {path} as an image: {error}", file=sys.stderr)
                failed = True
                continue
            logits = model(tt.asarray(preprocess(image, config)[None]))[0]
            shares, classes = tt.read(tt.topk(tt.softmax(logits), min(arguments.top, len(labels))))
            lines = (f"{share:7.1%}  {labels[number]}" for share, number in zip(shares, classes, strict=True))
            tqdm.write("\n".join([str(path), *lines]))
    sys.exit(int(failed))


if __name__ == "__main__":
    try:
        main()
    except tt.TeletensorError as error:
        raise SystemExit(f"error: {error}") from None
