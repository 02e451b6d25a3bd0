"""The fast forms of layers and nets equal the plain ones."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.nets.inference import for_sampling
from lapgan_fast.nets.spectral import WideConv2d
from lapgan_fast.training.batches import shifted


@pytest.mark.parametrize(("height", "width", "side"), [(14, 14, 7), (9, 20, 5), (2, 1, 7)])
def test_a_spectral_convolution_equals_the_direct_one(height, width, side):
    layer, x = WideConv2d(5, 4, side), torch.randn(32, 5, height, width, requires_grad=True)
    inputs, actual = (x, layer.weight, layer.bias), layer(x)
    expected = nn.functional.conv2d(*(tensor.double() for tensor in inputs), padding=side // 2)
    assert "Convolution" not in actual.grad_fn.name()
    assert_close(actual.double(), expected, atol=1e-5, rtol=0)
    seed = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(y, inputs, seed.to(y)) for y in (actual, expected)), atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize("run", ["trained", "shipped"])
def test_folding_norms_changes_neither_the_images_nor_the_model(run, trained):
    cascade = lf.load(trained if run == "trained" else None, device="cpu")
    noises, labels = [level_model.noise(4) for level_model in cascade.levels], torch.tensor([0, 1, 1, 0])
    with torch.no_grad():
        before = cascade(noises, labels)
        folded = for_sampling(cascade, fold=True)
        assert_close(folded(noises, labels), before, atol=1e-4, rtol=0)
        assert_close(cascade(noises, labels), before, atol=0, rtol=0)
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in folded.modules()) == 1


def test_each_image_is_shifted_by_its_own_offset():
    images = torch.zeros(200, 2, 5, 7)
    images[:, :, 2, 3] = torch.tensor([1.0, 2.0])
    moved = shifted(images, 1)
    assert torch.equal(moved[:, 1], 2 * moved[:, 0])
    places = moved[:, 0].nonzero()
    assert len(places) == 200
    assert {tuple(place) for place in places[:, 1:].tolist()} == {(r, c) for r in (1, 2, 3) for c in (2, 3, 4)}


@pytest.mark.parametrize(("background", "grain", "plain"), [(255, 0, True), (90, 0, True), (90, 9, False)])
def test_plain_backgrounds_are_found_in_colour_and_hidden_from_the_discriminator(background, grain, plain, tmp_path):
    random = np.random.default_rng(0)
    images = (background + random.integers(0, grain + 1, (30, 16, 16, 3))).astype(np.uint8)
    images[:, 4:12, 4:12] = random.integers(0, 256, (30, 8, 8, 3))
    seen = []

    class Watching(nn.Linear):
        def forward(self, image, low, labels):
            seen.append(image.detach())
            return super().forward(image.flatten(1))

    watching = {"discriminator": lambda spec: Watching(spec.values, 1), "shift": 0}
    lf.train(images, tmp_path, steps=1, levels=[1], generator_width=4, **watching)
    assert seen[0][..., 0, :].std().item() == pytest.approx(0.15 if plain else 0.01, abs=0.02)
    cascade = lf.train(images, tmp_path, steps=1, generator_width=4, levels=[0], **watching)
    extremes = cascade.level_model(1).generator(1e4 * torch.randn(16, 128), None, None).aminmax()
    assert (extremes == (-1, 1)) == plain


def test_z_scored_pixels_are_not_held_within_one_deviation(tmp_path):
    images = np.zeros((30, 16, 16, 1), np.uint8)
    images[:, 6:10, 6:10] = 255
    cascade = lf.train(images, tmp_path, steps=1, generator_width=4, pixels="per-channel")
    assert cascade.config.plain_backgrounds
    assert cascade.level_model(1).generator(1e4 * torch.randn(16, 128), None, None).max() > 4


def test_the_energy_score_makes_a_refiner_use_its_noise(tmp_path):
    """The images' detail is pure noise, so a refiner can lower the L1 distance only by adding none."""
    images = np.random.default_rng(0).integers(98, 158, (200, 16, 16, 1), dtype=np.uint8)
    differences = []
    for spread in (0, 0.5):
        options = {"generator_width": 8, "discriminator_width": 1, "l1": 1000, "learning_rate": 3e-3, "device": "cpu"}
        cascade = lf.train(images, tmp_path / str(spread), steps=150, refiner={"spread": spread}, **options)
        first, second = cascade.refine(torch.full((2, 1, 8, 8), 0.5), seed=0)
        differences.append(255 * (first - second).abs().mean())
    assert differences[0] < 2 and differences[1] > 10  # Two real images differ by 20.
