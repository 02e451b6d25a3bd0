"""Features from a pretrained network, and the distances FID and KID between sets of them."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lapgan_fast import cache, dispatch, files, runs, terminal
from lapgan_fast.data.images import centre_crop
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.pixels import check_scale

INCEPTION = "timm/inception_v3.tv_in1k"
_PREPROCESSING_VERSION = 2  # Raise it when `_batch` changes, so that cached features are made again.
_BATCH_PIXELS = {"cpu": 8 * 299**2, "cuda": 128 * 299**2}
# An image with less contrast is flat, and stretching it would only magnify rounding.
_LEAST_CONTRAST = 0.5 / 255


class FeatureNetwork:
    """Pooled features of a timm model, named on the Hugging Face hub or given as a folder. Needs the `fid` extra.

    Images are resized to `side`, by default the model's own, and standardised with the model's own statistics.
    """

    def __init__(
        self, weights: str = INCEPTION, side: int | None = None, device: torch.device | str | None = None
    ) -> None:
        import timm

        self.weights, self.device = weights, runs.default_device(device)
        name = f"local-dir:{weights}" if Path(weights).is_dir() else f"hf-hub:{weights}"
        try:
            model = timm.create_model(name, pretrained=True, num_classes=0)
        except Exception as error:  # The hub's errors share no base class.
            raise OSError(f"cannot load the weights {weights}: {str(error).splitlines()[0]}") from error
        self.model: Any = model.eval().requires_grad_(False).to(self.device)
        self.model.to(memory_format=torch.channels_last)
        trained_on: Any = self.model.pretrained_cfg
        self.side: int = trained_on["input_size"][-1] if side is None or trained_on.get("fixed_input_size") else side
        self._mean, self._deviation = (
            torch.tensor(trained_on[key], dtype=torch.float32, device=self.device)[:, None, None]
            for key in ("mean", "std")
        )

    def __call__(self, images: Array, cached: bool = False) -> Tensor:
        """[N, F], for grey or RGB images [N, C, H, W], as uint8 or in [0, 1]. With `cached`, they are kept on disk."""
        images = inputs.tensor(images, "images").detach()
        if images.ndim != 4 or images.shape[1] not in (1, len(self._mean)) or not len(images):
            raise ValueError(f"images must be [N, C, H, W] with 1 or {len(self._mean)} channels: {list(images.shape)}")
        check_scale(images, "images")
        if not cached:
            return self._features(images)
        path = cache.folder("features") / f"{self._cache_key(images)}.npy"
        try:
            features = torch.from_numpy(np.load(path))
        except (OSError, ValueError, EOFError):  # It is not there yet, or it is damaged.
            features = self._features(images)
            with files.replacing(path) as partial:
                np.save(partial, features.numpy())
            cache.trim(keep=path)
        cache.mark_used(path)
        return features

    def _cache_key(self, images: Tensor) -> str:
        """Of all that the features depend on."""
        about = (_PREPROCESSING_VERSION, self.side, str(self.model), self.device.type, images.shape, images.dtype)
        digest = hashlib.sha256(repr(about).encode())
        for tensor in (*images.split(1024), self._mean, self._deviation, *self.model.state_dict().values()):
            digest.update(tensor.contiguous().flatten().view(torch.uint8).cpu().numpy().data)
        return digest.hexdigest()[:24]

    def _features(self, images: Tensor) -> Tensor:
        batch_size = max(1, _BATCH_PIXELS.get(self.device.type, _BATCH_PIXELS["cpu"]) // self.side**2)
        return torch.cat([self._batch(batch) for batch in terminal.track(images.split(batch_size), "Features")])

    @torch.no_grad()
    @dispatch.without_autocast
    def _batch(self, images: Tensor) -> Tensor:
        white = 255 if images.dtype == torch.uint8 else 1
        images = images.to(self.device, torch.float32) / white
        # Without antialiasing, a large image would keep aliased detail that the same image, stored smaller, lacks.
        shrinks = max(images.shape[2:]) > self.side
        images = interpolate(images, (self.side, self.side), mode="bilinear", antialias=shrinks)
        standardised = (images - self._mean) / self._deviation
        return self.model(standardised.contiguous(memory_format=torch.channels_last)).cpu()


def as_fid28(images: Array) -> Tensor:
    """The central 28x28, each stretched to the full range, which is how the LAPGAN authors released their samples."""
    if min(images.shape[2:]) < 28:
        raise ValueError(f"FID-28 needs images of at least 28x28, not {images.shape[2]}x{images.shape[3]}")
    images = centre_crop(inputs.tensor(images, "images"), (28, 28)).contiguous()
    images = images if images.is_floating_point() else images / 255
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=_LEAST_CONTRAST)


def _checked(*sets: Tensor) -> list[Tensor]:
    if any(features.ndim != 2 or len(features) < 2 or features.shape[1] != sets[0].shape[1] for features in sets):
        raise ValueError(
            f"features must be [N, F] with one F and at least two rows, not {[list(s.shape) for s in sets]}"
        )
    if not all(features.isfinite().all() for features in sets):
        raise ValueError("features must be finite")
    return [features.detach().double() for features in sets]


def frechet_distance(samples: Tensor, real: Tensor) -> float:
    """FID, between features [N, F] and [M, F]."""
    sets = _checked(samples, real)
    # With covariances A^T A and B^T B, the trace of the root of their product is the nuclear norm of A B^T.
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in sets)
    shift = (sets[0].mean(0) - sets[1].mean(0)).square().sum()
    return float(shift + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum())


def kernel_distance(samples: Tensor, real: Tensor) -> float:
    """KID: the unbiased squared discrepancy under the cubic kernel, over all pairs of features [N, F] and [M, F]."""
    x, y = _checked(samples, real)

    def total(left: Tensor, right: Tensor) -> float:
        one, gain = left.new_ones(()), 1 / x.shape[1]
        return sum(float(torch.addmm(one, rows, right.T, alpha=gain).pow_(3).sum()) for rows in left.split(1024))

    within = [(total(s, s) - float((s.square().mean(1) + 1).pow(3).sum())) / (len(s) * (len(s) - 1)) for s in (x, y)]
    return sum(within) - 2 * total(x, y) / (len(x) * len(y))
