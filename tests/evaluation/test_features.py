import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.data.images import spread_indices

timm = pytest.importorskip("timm")

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def saved_network(folder, mean=MEAN):
    torch.manual_seed(0)
    overlay = {"mean": mean, "std": DEVIATION, "input_size": (3, 32, 32)}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay).eval()
    folder.mkdir(exist_ok=True)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    model.reset_classifier(0)
    return model.requires_grad_(False)


def test_a_network_gets_its_own_size_and_statistics(tmp_path):
    model, network = saved_network(tmp_path), lf.FeatureNetwork(str(tmp_path), device="cpu")
    images = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    expected = model((images / 255 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(DEVIATION)[:, None, None])
    for given in (images / 255, images, images.numpy(), images.double() / 255):
        assert_close(network(given), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(network(images, cached=True), expected)
    assert_close(network(images[:, :1]), network(images[:, :1].repeat(1, 3, 1, 1)))
    for wrong in (images / 127.5 - 1, images.float()):
        with pytest.raises(ValueError, match=r"uint8 or floats in \[0, 1\]"):
            network(wrong)
    with pytest.raises(ValueError, match="1 or 3 channels"):
        network(images.movedim(1, -1))


def test_large_images_are_reduced_as_pillow_reduces_them(tmp_path):
    saved_network(tmp_path)
    network, large = lf.FeatureNetwork(str(tmp_path)), torch.rand(1, 1, 200, 170)
    small = Image.fromarray(large[0, 0].numpy()).resize((32, 32), Image.Resampling.BILINEAR)
    assert_close(network(large), network(np.array(small)[None, None]), atol=1e-5, rtol=1e-4)


def test_cached_features_belong_to_the_preprocessing_too(tmp_path):
    images = torch.rand(2, 3, 32, 32)
    for name, mean in (("one", MEAN), ("other", (0, 0, 0))):
        saved_network(tmp_path / name, mean)
        network = lf.FeatureNetwork(str(tmp_path / name))
        assert torch.equal(network(images, cached=True), network(images))


@pytest.mark.parametrize("labels", [np.arange(1000) // 100, np.arange(1000) % 10], ids=["sorted", "cycling"])
def test_a_subset_has_every_class(labels):
    chosen = spread_indices(1000, 100)
    assert len(set(chosen)) == 100 and np.bincount(labels[chosen], minlength=10).min() >= 4
    assert spread_indices(5, 9).tolist() == [0, 1, 2, 3, 4]


def test_fid_takes_its_test_images_from_all_classes(shapes, tmp_path, monkeypatch):
    images, labels = shapes
    by_class = np.argsort(labels[:60], kind="stable")
    np.savez(tmp_path / "data.npz", x_train=images[60:], x_test=images[by_class])
    lf.train(tmp_path / "data.npz", tmp_path / "run", steps=1, generator_width=4, discriminator_width=4)
    saved_network(tmp_path / "network")
    real = []

    def recording(network, images, cached=False):
        real.extend(images if cached and not real else [])
        return images.mean((2, 3))

    monkeypatch.setattr(lf.FeatureNetwork, "__call__", recording)
    lf.evaluate(tmp_path / "run", samples=50, draws=1, fid=True, fid_samples=10, fid_weights=str(tmp_path / "network"))
    assert [bool(image[0].mean() > image[2].mean()) for image in real] == [True] * 5 + [False] * 5
