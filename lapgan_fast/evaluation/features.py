"""Features from a pretrained network, and the distances FID and KID between sets of them."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lapgan_fast import files, runs, terminal
from lapgan_fast.data.images import centre_crop

INCEPTION = "timm/inception_v3.tv_in1k"


class FeatureNetwork:
    """Pooled features of a timm model, named on the Hugging Face hub or given as a folder. Needs the `fid` extra."""

    def __init__(self, weights: str = INCEPTION, side: int = 299, device: torch.device | str | None = None) -> None:
        import timm

        self.weights, self.side, self.device = weights, side, runs.default_device(device)
        name = f"local-dir:{weights}" if Path(weights).is_dir() else f"hf-hub:{weights}"
        try:
            model = timm.create_model(name, pretrained=True, num_classes=0)
        except Exception as error:  # The hub's errors share no base class.
            raise OSError(f"cannot load the weights {weights}: {str(error).splitlines()[0]}") from error
        self.model: Any = model.eval().requires_grad_(False).to(self.device)
        self.model.to(memory_format=torch.channels_last)

    def __call__(self, images: Tensor, cached: bool = False) -> Tensor:
        """[N, F], for images [N, C, H, W] in [0, 1]. Cached features are found by the images' and weights' bytes."""
        if not cached:
            batches = images.split((128 if self.device.type == "cuda" else 8) * 299**2 // self.side**2)
            return torch.cat([self._batch(batch) for batch in terminal.track(batches, "Features")])
        digest = hashlib.sha256(repr((self.side, images.shape)).encode())
        for tensor in (*images.split(1024), *self.model.state_dict().values()):
            digest.update(tensor.contiguous().cpu().numpy())
        path = files.cache_folder("features") / f"{digest.hexdigest()[:24]}.npy"
        if not path.exists():
            with files.replacing(path) as partial:
                np.save(partial, self(images).numpy())
        return torch.from_numpy(np.load(path))

    def _batch(self, images: Tensor) -> Tensor:
        images = interpolate(images.to(self.device).float(), (self.side, self.side), mode="bilinear").expand(
            -1, 3, -1, -1
        )
        with torch.no_grad():
            return self.model((2 * images - 1).contiguous(memory_format=torch.channels_last)).cpu()


def as_fid28(images: Tensor) -> Tensor:
    """The central 28x28, each stretched to the full range, which is how the LAPGAN authors released their samples."""
    if min(images.shape[2:]) < 28:
        raise ValueError(f"FID-28 needs images of at least 28x28, not {images.shape[2]}x{images.shape[3]}")
    images = centre_crop(images, (28, 28)).contiguous()
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=1e-8)


def _checked(*sets: Tensor) -> list[Tensor]:
    if any(features.ndim != 2 or len(features) < 2 or features.shape[1] != sets[0].shape[1] for features in sets):
        raise ValueError(
            f"features must be [N, F] with one F and at least two rows, not {[list(s.shape) for s in sets]}"
        )
    return [features.double() for features in sets]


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
