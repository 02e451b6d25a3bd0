"""The presets, pinned to the papers."""

import numpy as np
import pytest
import torch
from torch import nn

import lapgan_fast as lf
from lapgan_fast.config import Layers, presets
from lapgan_fast.data.images import Images
from lapgan_fast.ranks import RankGroup
from lapgan_fast.training.batches import Store
from lapgan_fast.training.level_trainer import LevelTrainer


def make_trainer(preset, level, classes=10, **settings):
    layers = Layers(preset, None, settings)
    size = layers.settings.size or (32, 32)
    pixels = np.random.default_rng(0).integers(0, 256, (8, *size, 3), dtype=np.uint8)
    facts = {
        "classes": list(map(str, range(classes))),
        "class_counts": [1] * classes,
        "training_images": 8,
        "fingerprint": "",
    }
    images = Images(pixels, np.arange(8) if classes else None)
    return LevelTrainer(layers.resolve(images.shape, **facts), level, Store(images, torch.device("cpu")), RankGroup())


def weights(net):
    return [
        tuple(layer.weight.shape)
        for layer in net.modules()
        if isinstance(layer, (nn.Linear, nn.Conv2d, nn.ConvTranspose2d))
    ]


def kinds(layers):
    return " ".join(type(layer).__name__ for layer in layers)


def test_level_sizes():
    for preset, sides in {
        "cifar10-paper": [28, 14, 8],
        "stl10-paper": [96, 64, 32, 16, 8],
        "lsun-paper": [64, 32, 16, 8, 4],
    }.items():
        config = make_trainer(preset, len(sides) - 1).config
        assert config.level_sizes == tuple((side, side) for side in sides) and config.filter == "lapgan"


def test_cifar10_paper():
    coarsest, finest = make_trainer("cifar10-paper", 2, classes=0), make_trainer("cifar10-paper", 0)
    assert weights(coarsest.level_model) == [(1200, 100), (1200, 1200), (192, 1200)]
    assert weights(coarsest.discriminator) == [(600, 192), (600, 600), (1, 600)]
    assert weights(finest.level_model) == [(64, 4, 7, 7), (28 * 28, 10), (64, 65, 7, 7), (3, 64, 5, 5)]
    assert weights(finest.discriminator) == [(64, 3, 5, 5), (24 * 24, 10), (64, 65, 5, 5), (1, 64 * 10 * 10)]
    noise = finest.level_model.noise(50)
    assert noise.shape == (50, 1, 28, 28) and -1 <= noise.min() < -0.99 and 0.99 < noise.max() <= 1


def test_an_epoch_has_each_of_the_four_crops_once():
    finest = make_trainer("cifar10-paper", 0)
    seen = (
        finest.batches.prepare(*finest.batches.fetch(0, 0, 32)).images * finest.level_model.deviation
        + finest.level_model.mean
    )
    images = finest.batches.images.tensor()
    crops = torch.cat([images[..., top : top + 28, left : left + 28] for top in (0, 4) for left in (0, 4)])
    distance, index = lf.nearest(seen, crops)
    assert distance.max() < 1e-8 and sorted(index[:, 0].tolist()) == list(range(32))


def test_the_dense_generator_does_not_collapse_under_the_papers_sgd():
    trainer = make_trainer("cifar10-paper", 2, classes=0, generator_width=600, discriminator_width=100, batch_size=32)
    for step in range(300):
        trainer.step(step)
    real = lf.pyr_down(trainer.batches.images.tensor()[..., :28, :28], 8, filter="box")
    assert trainer.level_model(trainer.level_model.noise(100), None, None).std(0).mean() > 0.3 * real.std(0).mean()


def test_lsun_paper():
    trainer = make_trainer("lsun-paper", 3, classes=0)
    assert weights(trainer.level_model) == [
        (64, 4, 7, 7),
        (368, 16, 7, 7),
        (128, 92, 7, 7),
        (224, 32, 5, 5),
        (3, 224, 7, 7),
    ]
    assert weights(trainer.discriminator) == [(48, 3, 3, 3), (448, 12, 5, 5), (416, 28, 7, 7), (1, 416)]
    block = "Conv2d ReLU BatchNorm2d"
    assert (
        kinds(trainer.level_model.generator.layers)
        == f"{block} {block} Dropout2d {block} PairPooling {block} Dropout2d Conv2d BatchNorm2d"
    )


def test_gan():
    trainer = make_trainer("gan", 0, classes=0)
    assert weights(trainer.level_model) == [(8000, 100), (8000, 8000), (3072, 8000)]
    assert weights(trainer.discriminator) == [(1600, 3072), (1600, 1600), (1, 1600)]
    assert (
        kinds(trainer.level_model.generator.layers) == "Linear ReLU Linear Sigmoid Linear"
        and trainer.settings.batch_size == 100
    )
    deviations = [net.layers[0].weight.std().item() for net in (trainer.level_model.generator, trainer.discriminator)]
    assert deviations == pytest.approx([0.05, 0.005], rel=0.01)


def test_dcgan():
    trainer = make_trainer("dcgan", 0)
    assert weights(trainer.level_model) == [(110, 256, 4, 4), (256, 128, 4, 4), (128, 64, 4, 4), (64, 3, 4, 4)]
    assert weights(trainer.discriminator) == [(64, 13, 4, 4), (128, 64, 4, 4), (256, 128, 4, 4), (1, 256, 4, 4)]
    assert (
        kinds(trainer.level_model.generator.layers) == "ConvTranspose2d BatchNorm2d ReLU " * 3 + "ConvTranspose2d Tanh"
    )
    assert kinds(trainer.discriminator.layers) == "Conv2d LeakyReLU " + "Conv2d BatchNorm2d LeakyReLU " * 2 + "Conv2d"
    settings = trainer.optimizers["generator_optimizer"].param_groups[0]
    assert (settings["lr"], settings["betas"]) == (2e-4, (0.5, 0.999))


@pytest.mark.parametrize(("epoch", "momentum"), [(0, 0.5), (100, 0.58), (1000, 0.8)])
def test_sgd_follows_the_papers_schedule_with_damped_momentum(epoch, momentum):
    trainer = make_trainer("cifar10-paper", 2, batch_size=8)
    trainer.step(epoch * 8)  # 32 crops, of which D sees 4 a step
    optimizer, bias = trainer.optimizers["generator_optimizer"], trainer.level_model.generator.layers[4].bias
    before, velocity = bias.detach().clone(), optimizer.state[bias]["momentum_buffer"].clone()
    bias.grad = torch.ones_like(bias)
    optimizer.step()
    torch.testing.assert_close(before - bias, 0.02 / (1 + 4e-5) ** epoch * (momentum * velocity + 1 - momentum))


@pytest.mark.parametrize("preset", presets())
def test_every_preset_trains_and_samples(preset, shapes, tmp_path):
    small = {"batch_size": 4, "generator_width": 8, "discriminator_width": 8}
    small |= {"size": 18, "crop": 16, "sizes": [8, 4], "validate_every": 0} if preset == "lsun-paper" else {}
    cascade = lf.train(shapes, tmp_path, preset, steps=2, **small)
    images = cascade.sample(3, "red", seed=0)
    assert images.shape == (3, 3, *cascade.config.crop) and 0 <= images.min() < images.max() <= 1


@pytest.mark.parametrize("preset", ["default", "dcgan"])
@pytest.mark.parametrize(("size", "channels"), [((16, 16), 1), ((17, 45), 3), ((256, 16), 1)])
def test_any_size(preset, size, channels, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (12, *size, channels), dtype=np.uint8)
    cascade = lf.train(images, tmp_path, preset, steps=1, batch_size=2, generator_width=2, discriminator_width=2)
    assert cascade.sample(2).shape == (2, channels, *size) and not cascade.classes
