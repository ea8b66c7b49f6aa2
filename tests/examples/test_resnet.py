import re

import numpy as np
import pytest
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_images

import teletensor as tt
from examples.resnet import FILES, MODEL, folder_of, load, preprocess, read_image
from tests.examples import oracles

WHITE = [255, 255, 255]


@pytest.fixture(scope="module")
def photos():
    """A Chinese pavilion and a flower."""
    return load_sample_images().filenames


@pytest.mark.full
def test_the_logits_agree_with_pytorch(roomy_session, photos):
    import torch

    (model, config), reference = load(), oracles.resnet18(folder_of(MODEL, FILES))
    images = np.stack([preprocess(read_image(photo), config) for photo in photos])

    with tt.no_grad(), torch.no_grad():
        ours, theirs = model(tt.asarray(images)).into_data(), reference(torch.tensor(images)).logits.numpy()

    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3, strict=True)


@pytest.mark.full
def test_the_program_names_what_is_in_a_photo_without_pytorch(start, photos):
    program = start("resnet.py", photos[0])

    labels = re.findall(r"%  (.+)", program.communicate()[0])

    assert program.returncode == 0
    assert len(labels) == 5
    assert {"palace", "monastery"} <= set(labels)


@pytest.mark.full
def test_files_that_are_no_images_are_named_and_the_rest_are_classified(call, photos, tmp_path):
    missing, text, cut = (tmp_path / name for name in ("missing.jpg", "text.jpg", "cut.png"))
    text.write_text("not a picture")
    read_image(photos[0]).save(cut)
    cut.write_bytes(cut.read_bytes()[:5000])

    done = call("resnet.py", missing, text, cut, photos[0])

    assert done.returncode == 1
    assert re.findall(r"cannot read (\S+) as an image", done.stderr) == [str(missing), str(text), str(cut)]
    assert "palace" in done.stdout


@pytest.mark.parametrize(
    ("mode", "color", "seen"),
    [
        ("L", 100, [100] * 3),
        ("I;16", 100 * 257, [100] * 3),
        ("1", 1, WHITE),
        ("LA", (0, 0), WHITE),
        ("RGBA", (10, 20, 30, 0), WHITE),
        ("RGBA", (10, 20, 30, 255), [10, 20, 30]),
    ],
)
def test_gray_and_transparent_pictures_are_read_as_a_viewer_shows_them(tmp_path, mode, color, seen):
    Image.new(mode, (1, 1), color).save(tmp_path / "picture.png")

    assert np.asarray(read_image(tmp_path / "picture.png")).tolist() == [[seen]]


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    upright = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.png", exif=exif)

    np.testing.assert_array_equal(read_image(tmp_path / "photo.png"), upright)


@pytest.mark.parametrize("size", [(400, 100), (100, 400)])
def test_preprocessing_keeps_the_middle_and_normalizes_each_channel(size):
    settings = {"input_size": [3, 8, 8], "crop_pct": 0.5, "interpolation": "bilinear", "mean": [0.5, 0, 0.1]}
    image = Image.new("RGB", size, "blue")
    x, y = size[0] // 2, size[1] // 2
    image.paste((255, 51, 0), (x - 35, y - 35, x + 35, y + 35))

    pixels = preprocess(image, {"pretrained_cfg": settings | {"std": [0.25, 1, 0.1]}})

    np.testing.assert_allclose(pixels, np.broadcast_to(np.float32([2, 0.2, -1])[:, None, None], (3, 8, 8)), strict=True)
