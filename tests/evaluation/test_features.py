import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.data.images import spread_indices

timm = pytest.importorskip("timm")

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def saved_network(folder, mean=MEAN, interpolation="bilinear"):
    torch.manual_seed(0)
    overlay = {"mean": mean, "std": DEVIATION, "input_size": (3, 32, 32), "interpolation": interpolation}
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


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(200, 170), (9, 11)])
def test_images_are_resized_as_pillow_does_with_the_networks_filter(tmp_path, interpolation, size):
    saved_network(tmp_path, interpolation=interpolation)
    network, image = lf.FeatureNetwork(str(tmp_path)), torch.rand(1, 1, *size)
    resized = Image.fromarray(image[0, 0].numpy()).resize((32, 32), Image.Resampling[interpolation.upper()])
    assert_close(network(image), network(np.array(resized).clip(0, 1)[None, None]), atol=1e-5, rtol=1e-4)


def test_dinov2_equals_its_own_pipeline(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    model, square = transformers.Dinov2Model(config).eval(), {"height": 56, "width": 56}
    processor = transformers.BitImageProcessor(size=square, crop_size=square, image_mean=MEAN, image_std=DEVIATION)
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    images = torch.randint(60, 200, (3, 3, 20, 20), dtype=torch.uint8)
    with torch.no_grad():
        expected = model(**processor(list(images), return_tensors="pt")).pooler_output
    # That pipeline rounds the enlarged image to bytes.
    assert_close(lf.FeatureNetwork(tmp_path)(images), expected, atol=0.01, rtol=0)
    with pytest.raises(OSError, match="multiple of 14"):
        lf.FeatureNetwork(tmp_path, 30)


def test_transformers_loads_in_the_repositorys_root():
    """It imports a package named as our folder of kernels is."""
    pytest.importorskip("transformers")
    subprocess.run(
        [sys.executable, "-c", "from transformers import Dinov2Model"], cwd=Path(__file__).parents[2], check=True
    )


class _RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_the_fid_inception_equals_torch_fidelitys_own_pipeline(tmp_path, monkeypatch):
    torch_fidelity = pytest.importorskip("torch_fidelity")
    from torch_fidelity import feature_extractor_inceptionv3 as inception
    from torch_fidelity.utils import extract_featuresdict_from_input_id

    with monkeypatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        weights = inception.FeatureExtractorInceptionV3("inception", ["2048"]).state_dict()
    for values in weights.values():
        if values.ndim == 4:
            torch.nn.init.kaiming_normal_(values)
    torch.save(weights, path := tmp_path / "random.pth")
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)

    class Images(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return images[index]

    extractor = torch_fidelity.FeatureExtractorInceptionV3("inception", ["2048"], feature_extractor_weights_path=path)
    options = {"input1": Images(images), "cuda": False, "verbose": False, "save_cpu_ram": True}
    expected = extract_featuresdict_from_input_id(1, extractor, **options)["2048"]
    network = lf.FeatureNetwork(path, device="cpu")
    assert expected.std(0).mean() > 1e-3 and not network.is_standard
    assert_close(network(images / 255), expected)

    torch.save({"weight": _RunsCode(tmp_path / "ran")}, path)
    with pytest.raises(OSError, match="not a plain dictionary"):
        lf.FeatureNetwork(path)
    assert not (tmp_path / "ran").exists()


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

    def recording(network, images, **_):
        real.extend([] if real else images)
        return images.mean((2, 3))

    monkeypatch.setattr(lf.FeatureNetwork, "__call__", recording)
    lf.evaluate(tmp_path / "run", samples=50, draws=1, fid=True, fid_samples=10, fid_weights=str(tmp_path / "network"))
    assert [bool(image[0].mean() > image[2].mean()) for image in real] == [True] * 5 + [False] * 5
