import math

import numpy as np
import pyramid_truth
import pytest
import torch

import lapgan_fast as lf


@pytest.mark.parametrize(
    ("filter", "sizes"),
    [
        ("box", [(5, 7), (3, 4)]),
        ("binomial", [(5, 7), (3, 4)]),
        ("lapgan", [(7, 8), (4, 3)]),
        (lf.Filter([1, 3, 2], "zero"), [(5, 7)]),
    ],
)
def test_the_multiscale_estimator_is_a_closed_form_gaussian(filter, sizes):
    """With one zero sample per level, the density is Gaussian, with a precision that the levels' matrices give."""
    shapes, sigmas = [(10, 14), *sizes], [0.7, 1.3, 0.4][: len(sizes) + 1]
    precision, chain = 0, np.eye(140)
    for fine, coarse, sigma in zip(shapes, sizes, sigmas):
        reduction = np.kron(*(pyramid_truth.reduce_matrix(filter, *sides) for sides in zip(fine, coarse)))
        precision += chain.T @ (np.eye(reduction.shape[1]) - np.linalg.pinv(reduction) @ reduction) @ chain / sigma**2
        chain = reduction @ chain
    precision = torch.tensor(precision + chain.T @ chain / sigmas[-1] ** 2)
    gaussian = torch.distributions.MultivariateNormal(torch.zeros(140).double(), precision_matrix=precision)
    images = torch.rand(6, 2, 10, 14, dtype=torch.float64)

    def refine(index, coarse):
        return coarse.new_zeros(len(coarse), 2, *shapes[index])

    zero = images.new_zeros(1, 2, *sizes[-1])
    result = lf.multiscale_likelihood(zero, refine, images, images, sizes, filter=filter, draws=3, sigmas=sigmas)
    torch.testing.assert_close(result.values, gaussian.log_prob(images.flatten(2)).sum(1))


def test_sigmas_come_from_the_validation_images():
    validation, test = 0.5 + 0.1 * torch.randn(400, 1, 8, 8), 0.5 + 0.05 * torch.randn(50, 1, 8, 8)
    result = lf.multiscale_likelihood(
        torch.full((1, 1, 4, 4), 0.5),
        lambda _, low: lf.pyr_up(low, filter="box"),
        validation,
        test,
        [4],
        filter="box",
        draws=1,
    )
    assert result.sigmas == pytest.approx((0.1, 0.05), rel=0.03)
    expected = torch.distributions.Normal(0.5, 0.1).log_prob(test).sum((1, 2, 3)).double()
    torch.testing.assert_close(result.values, expected, rtol=0.02, atol=0)
    summary = lf.flat_likelihood(torch.full((1, 1, 8, 8), 0.5), validation, test).summary()
    assert summary["sigma"] == pytest.approx([0.1], rel=0.02)
    assert summary["mean"] == pytest.approx(expected.mean().item(), rel=0.02)
    assert summary["standard_error"] == pytest.approx(summary["deviation"] / math.sqrt(50))


def _memorisation(*sets):
    found = lf.memorisation(*sets)
    return [found.copies, found.closer, *found.distance.flatten().tolist()]


def _multiscale(samples, *sets):
    coarse = samples[..., ::2, ::2]
    return lf.multiscale_likelihood(coarse, lambda _, low: lf.pyr_up(low), *sets, [8], draws=1).values.tolist()


SCORES = {
    "memorisation": _memorisation,
    "flat": lambda *sets: lf.flat_likelihood(*sets).values.tolist(),
    "multiscale": _multiscale,
    "sliced_wasserstein": lambda samples, real, _: list(lf.sliced_wasserstein(samples, real).values()),
}


@pytest.mark.parametrize("name", SCORES)
def test_a_score_is_the_same_on_any_scale_or_refuses(name):
    score, sets = SCORES[name], torch.randint(256, (3, 20, 3, 16, 16), dtype=torch.uint8)
    sets[0, :5] = sets[1, :5] // 2 * 2
    floats = list(sets / 255)
    expected = pytest.approx(score(*floats), rel=1e-4)
    assert score(*sets) == expected and score(*sets.numpy()) == expected
    with torch.autocast("cpu", torch.bfloat16):
        assert score(*floats) == expected
    for position in range(3):
        before, after = floats[:position], floats[position + 1 :]
        assert score(*before, sets[position], *after) == expected
        for other in (2 * floats[position] - 1, 255 * floats[position]):
            if name == "sliced_wasserstein":
                assert score(*before, other, *after) == expected
            else:
                with pytest.raises(ValueError, match=r"uint8 or floats in \[0, 1\]"):
                    score(*before, other, *after)


def test_flat_rows_may_have_any_scale_but_only_one():
    train, held_out = torch.rand(2, 50, 300)
    assert lf.memorisation(9 * train, 9 * train, 9 * held_out).copies == 1
    with pytest.raises(ValueError, match="samples has values from -1"):
        lf.memorisation(2 * train - 1, train, held_out)


def test_a_few_stray_values_pass_and_a_nan_does_not():
    images = torch.rand(30, 3, 8, 8)
    strayed = images.clone()
    strayed[0, 0, 0] = 1.6
    assert lf.memorisation(strayed, images, images.flip(1)).flagged
    strayed[0, 0, 0] = torch.nan
    for score in SCORES.values():
        with pytest.raises(ValueError, match="not finite"):
            score(strayed, images, images)


def test_held_out_images_that_alternate_between_two_classes_stand_for_both():
    brightness = 0.7 * (torch.arange(400) % 2)[:, None, None, None]
    fresh, train, held_out = 0.3 * torch.rand(3, 400, 3, 8, 8) + brightness
    found = lf.memorisation(fresh, train, held_out)
    assert found.copies == found.held_out_copies == 0


@pytest.mark.parametrize("grey", [0, 0.3, 0.7, 178.5])
def test_flat_images_have_no_detail_to_compare(grey):
    flat = torch.full((8, 3, 33, 70), float(grey))
    assert lf.sliced_wasserstein(flat, flat) == {"33x70": 0, "17x35": 0}
    faint = 0.7 + torch.randint(2, flat.shape) / 255
    assert lf.sliced_wasserstein(flat, faint)["33x70"] > 500
    assert lf.as_fid28(lf.pyr_up(flat / max(grey, 1), (40, 100), filter="linear")).max() < 1e-3


def test_a_copier_is_flagged_and_a_blur_is_not():
    train, held_out, fresh = torch.rand(3, 300, 3, 8, 8)
    partly = torch.cat([train[:30] + 0.05 * torch.randn_like(train[:30]), fresh[30:]])
    found = lf.memorisation(partly, train.split(70), held_out)
    assert found.flagged and found.copies == pytest.approx(0.1) and found.index[:30, 0].tolist() == list(range(30))
    honest, blurred = (lf.memorisation(samples, train, held_out) for samples in (fresh, fresh / 2 + 0.25))
    assert not honest.flagged and honest.closer == pytest.approx(0.5, abs=0.12)
    assert not blurred.flagged and blurred.closer == 1


def test_sliced_wasserstein_sees_the_level_that_differs():
    real, other = torch.randn(2, 100, 3, 32, 32)
    same = lf.sliced_wasserstein(other, real)
    assert list(same) == ["32x32", "16x16"] and max(same.values()) < 40
    assert lf.sliced_wasserstein(5 * other + 1, real) == pytest.approx(same, rel=1e-3)
    low = lf.pyr_down(other)
    changed = lf.sliced_wasserstein(other + lf.pyr_up(low.mean((2, 3), keepdim=True).sign().expand_as(low)), real)
    assert changed["32x32"] == pytest.approx(same["32x32"], rel=1e-3) and changed["16x16"] > 5 * same["16x16"]


@pytest.mark.parametrize("kind", ["noise", "sparse"])
def test_sliced_wasserstein_equals_the_mean_difference_of_sorted_projections(kind):
    sets = torch.rand(2, 30, 3, 15, 19) ** torch.tensor([1, 2]).view(2, 1, 1, 1, 1)
    if kind == "sparse":
        sets *= torch.rand_like(sets) < 0.002
    source, patches = torch.Generator().manual_seed(5), []
    for images in sets.double():
        tops, lefts = (torch.randint(side - 6, (30, 128), generator=source).tolist() for side in (15, 19))
        found = [
            image[:, t : t + 7, x : x + 7] for image, *corners in zip(images, tops, lefts) for t, x in zip(*corners)
        ]
        deviation, mean = torch.std_mean(found := torch.stack(found), (0, 2, 3), keepdim=True)
        patches.append(((found - mean) / deviation).flatten(1))
    directions = torch.nn.functional.normalize(torch.randn(512, 147, generator=source)).double()
    ours, theirs = ((directions @ rows.T).sort().values for rows in patches)
    expected = 1000 * (ours - theirs).abs().mean().item()
    assert expected > 10 and lf.sliced_wasserstein(*sets, seed=5) == {"15x19": pytest.approx(expected, abs=0.1)}


def _pictures(count, side):
    """Smooth shapes with fine grain, which a shift of two pixels takes far from themselves."""
    coarse = torch.nn.functional.interpolate(torch.rand(count, 3, 8, 8), side, mode="bicubic")
    return (coarse + 0.1 * torch.randn_like(coarse)).clamp(0, 1)


def _moved(images, down, right, mode):
    side = images.shape[2]
    return torch.nn.functional.pad(images, (4,) * 4, mode)[..., 4 - down :, 4 - right :][..., :side, :side]


AUGMENTATIONS = {
    "mirrored": lambda images: images.flip(3),
    "rolled": lambda images: images.roll((2, -2), (2, 3)),
    "moved over black": lambda images: _moved(images, 0, 2, "constant"),
    "both, and by four": lambda images: _moved(images.flip(3), -4, 1, "reflect"),
}


@pytest.mark.parametrize("side", [28, 64])
@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_augmented_copies_are_flagged_and_their_originals_named(augmentation, side):
    train, held_out, fresh = _pictures(200, side), _pictures(60, side), _pictures(30, side)
    copies = AUGMENTATIONS[augmentation](train[::20]) + 0.02 * torch.randn(10, 3, side, side)
    found = lf.memorisation(torch.cat([copies, fresh]), train.split(70), held_out)
    assert found.flagged and found.held_out_copies == 0
    assert found.original.tolist() == [*range(0, 200, 20), *[-1] * 30]


def test_fid_and_kid_agree_with_torchmetrics():
    fid, kid = pytest.importorskip("torchmetrics.image.fid"), pytest.importorskip("torchmetrics.image.kid")
    x, y = torch.randn(2, 200, 30, dtype=torch.float64) @ torch.rand(2, 30, 30, dtype=torch.float64)
    expected = fid._compute_fid(x.mean(0), x.T.cov(), y.mean(0), y.T.cov())
    assert lf.frechet_distance(x, y) == pytest.approx(expected.item(), rel=1e-6)
    assert lf.kernel_distance(x, y) == pytest.approx(kid.poly_mmd(x, y).item(), rel=1e-9)
    assert lf.frechet_distance(x[:10], x[:10] + 2) == pytest.approx(4 * 30)


def test_fid28_crops_and_stretches():
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(lf.as_fid28(images / 2 + 0.2), images[..., 2:30, 2:30], atol=5e-3, rtol=0)
