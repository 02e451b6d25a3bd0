"""The public encoder of images, with its batching and its cache, and the preprocessing of FID-28."""

import functools
import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import cache, dispatch, files, runs, terminal
from lapgan_fast.data.images import centre_crop
from lapgan_fast.evaluation.pretrained import load_network
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.pixels import check_scale

INCEPTION = "timm/inception_v3.tv_in1k"  # torchvision's weights, which FID-28 uses
INCEPTION_SIDE = 299
ALIASES = {"dinov2": "facebook/dinov2-small"}

_PREPROCESSING_VERSION = 3  # Raise it when preprocessing changes, so that cached features are made again.
# A batch has at most this many pixels after resizing. Larger batches keep a GPU busy, and take more memory.
_BATCH_PIXELS = {"cpu": 8 * INCEPTION_SIDE**2, "cuda": 128 * INCEPTION_SIDE**2}
_MAX_SIDE = 1024  # This catches a mistyped side before it exhausts the memory.
_HASH_CHUNK_IMAGES = 1024  # Images are hashed this many at a time, so that a large set is never copied whole.
_HASH_DIGITS = 24  # 96 bits make a collision in the cache implausible.

_FID28_SIZE = (28, 28)
# An image with less contrast than half a grey level is flat, and stretching it would only magnify rounding errors.
_MIN_CONTRAST = 0.5 / 255


class FeatureNetwork:
    """A pretrained network that turns images into features, for the scores that take features.

    It needs the `fid` extra, and runs in float32. Images are resized whole, never cropped, and are standardised with
    the statistics that the network was trained with.

    - `weights`: `"dinov2"`; the name of any timm model; a timm or DINOv2 model on the Hugging Face hub or in a folder;
      `"inception"` for the standard network of FID; or a file of that network's weights. The default is torchvision's
      Inception v3, whose scores differ from published FIDs.
    - `side`: the side in pixels that images are resized to, at most 1024. By default it is the network's own, and a
      timm model with a fixed input size always uses its own.
    - `device`: where the network runs. By default, it is a GPU if there is one.
    """

    def __init__(
        self, weights: str = INCEPTION, side: int | None = None, device: torch.device | str | None = None
    ) -> None:
        if side is not None and not 1 <= side <= _MAX_SIDE:
            raise ValueError(f"an encoder's side must be between 1 and {_MAX_SIDE}, not {side}")
        self.weights = ALIASES.get(str(weights), str(weights))
        self.device = runs.default_device(device)
        try:
            network = load_network(self.weights, side)
        except ModuleNotFoundError:
            raise  # The command line explains which extra is missing.
        except Exception as error:  # The hub's errors share no base class.
            first_line = str(error).strip().partition("\n")[0]
            raise OSError(f"cannot load the weights {self.weights}: {first_line or type(error).__name__}") from error
        self._network = network.eval().requires_grad_(False).to(self.device)
        self.model = network.model
        self.side = network.side
        self.is_standard = network.is_standard

    @property
    def name(self) -> str:
        """The weights and the side in words, to print beside a score."""
        return "the standard Inception" if self.is_standard else f"{self.weights} at {self.side} px"

    def __call__(self, images: Array, cached: bool = False, progress: bool = True) -> Tensor:
        """Return the features of images, as float32 `[N, F]` on the CPU.

        - `images`: grey or RGB images `[N, C, H, W]`, as uint8 or as floats in `[0, 1]`.
        - `cached`: keep the features on disk, and reuse them when the same network gets the same images again.
        - `progress`: show a progress bar.
        """
        images = inputs.tensor(images, "images").detach()
        if images.ndim != 4 or images.shape[1] not in (1, 3) or not len(images):
            raise ValueError(f"images must be [N, C, H, W] with 1 or 3 channels: {list(images.shape)}")
        check_scale(images, "images")
        if not cached:
            return self._features(images, progress)
        path = cache.folder("features") / f"{self._cache_key(images)}.npy"
        try:
            features = torch.from_numpy(np.load(path))
        except (OSError, ValueError, EOFError):  # The file is not there yet, or it is damaged.
            features = self._features(images, progress)
            with files.replacing(path) as partial:
                np.save(partial, features.numpy())
            cache.trim(keep=path)
        cache.mark_used(path)
        return features

    @functools.cached_property
    def _network_hash(self) -> str:
        settings = (_PREPROCESSING_VERSION, self._network.resizing, str(self.model), self.device.type)
        return _hash(settings, self.model.state_dict().values())

    def _cache_key(self, images: Tensor) -> str:
        """Return a hash of everything that the features depend on."""
        settings = (self._network_hash, images.shape, images.dtype)
        return _hash(settings, images.split(_HASH_CHUNK_IMAGES))

    def _features(self, images: Tensor, progress: bool) -> Tensor:
        batch_pixels = _BATCH_PIXELS.get(self.device.type, _BATCH_PIXELS["cpu"])
        batches = images.split(max(1, batch_pixels // self.side**2))
        tracked = terminal.track(batches, "Features") if progress else batches
        return torch.cat([self._batch(batch) for batch in tracked])

    @torch.no_grad()
    @dispatch.without_autocast
    def _batch(self, images: Tensor) -> Tensor:
        white = 255 if images.dtype == torch.uint8 else 1
        images = images.to(self.device, torch.float32) / white
        features = self._network(images.expand(-1, 3, -1, -1))
        # A class token is a view, which without the copy would keep all the other tokens in memory.
        return features.to("cpu", copy=True)


def _hash(settings: object, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in tensors:
        as_bytes = tensor.contiguous().flatten().view(torch.uint8)
        digest.update(as_bytes.cpu().numpy().data)
    return digest.hexdigest()[:_HASH_DIGITS]


def as_fid28(images: Array) -> Tensor:
    """Crop images to their central 28x28 and stretch each to the full range, as FID-28 requires.

    The LAPGAN authors released their samples in this form. To compare a model with those samples, apply it to both
    the generated and the real images before encoding them.

    - `images`: `[N, C, H, W]` of at least 28x28, as uint8 or as floats in `[0, 1]`.

    The result is floats `[N, C, 28, 28]`. Each image's lowest value is 0, and its highest is 1 unless it is flat.
    """
    images = inputs.tensor(images, "images")
    if images.ndim != 4:
        raise ValueError(f"images must be [N, C, H, W], not {list(images.shape)}")
    if min(images.shape[2:]) < min(_FID28_SIZE):
        raise ValueError(f"FID-28 needs images of at least 28x28, not {images.shape[2]}x{images.shape[3]}")
    images = centre_crop(images, _FID28_SIZE).contiguous()
    if not images.is_floating_point():
        images = images / 255
    lowest = images.amin((1, 2, 3), keepdim=True)
    highest = images.amax((1, 2, 3), keepdim=True)
    return (images - lowest) / (highest - lowest).clamp(min=_MIN_CONTRAST)
