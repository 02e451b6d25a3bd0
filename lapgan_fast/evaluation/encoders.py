"""Pretrained networks that turn images into features, each with the preprocessing that it was trained with."""

import functools
import hashlib
import io
import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from lapgan_fast import cache, dispatch, files, runs, terminal
from lapgan_fast.data.images import centre_crop
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.pixels import check_scale

INCEPTION = "timm/inception_v3.tv_in1k"  # torchvision's weights, which FID-28 uses
INCEPTION_SIDE = 299
STANDARD_INCEPTION = "inception"  # the weights that published FIDs use
ALIASES = {"dinov2": "facebook/dinov2-small"}
# The start of the SHA-256 of the standard weights' file, which is also the end of its name.
_STANDARD_HASH = "6726825d"
_PREPROCESSING_VERSION = 3  # Raise it when preprocessing changes, so that cached features are made again.
_BATCH_PIXELS = {"cpu": 8 * 299**2, "cuda": 128 * 299**2}
_LARGEST_SIDE = 1024
# An image with less contrast is flat, and stretching it would only magnify rounding.
_LEAST_CONTRAST = 0.5 / 255


@dataclass(frozen=True)
class _Resizing:
    """The whole image is resized, never cropped, since all of it is being judged."""

    side: int
    mode: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __call__(self, images: Tensor) -> Tensor:
        # Antialiasing gives Pillow's results. Without it, a large image would keep detail that a smaller copy lacks.
        antialias = self.mode == "bicubic" or max(images.shape[2:]) > self.side
        images = interpolate(images, (self.side, self.side), mode=self.mode, antialias=antialias)
        images = images.clamp(0, 1) if self.mode == "bicubic" else images
        mean, deviation = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.deviation))
        return ((images - mean) / deviation).contiguous(memory_format=torch.channels_last)


class _Network(nn.Module):
    """From images [B, 3, H, W] in [0, 1] to features [B, F]."""

    model: Any
    side: int
    resizing: _Resizing | None = None
    is_standard = False  # whether it gives the FID that papers print


class _Timm(_Network):
    def __init__(self, name: str, side: int | None) -> None:
        import timm

        super().__init__()
        self.model = timm.create_model(name, pretrained=True, num_classes=0).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        trained_on = self.model.pretrained_cfg
        self.side = trained_on["input_size"][-1] if side is None or trained_on.get("fixed_input_size") else side
        # Inception is enlarged bilinearly in every version of FID.
        is_bicubic = trained_on.get("interpolation") == "bicubic" and trained_on.get("architecture") != "inception_v3"
        mode = "bicubic" if is_bicubic else "bilinear"
        self.resizing = _Resizing(self.side, mode, tuple(trained_on["mean"]), tuple(trained_on["std"]))

    def forward(self, images: Tensor) -> Tensor:
        assert self.resizing is not None
        return self.model(self.resizing(images))


class _Dinov2(_Network):
    """The class token after the last norm."""

    def __init__(self, name: str, side: int | None) -> None:
        import transformers

        super().__init__()
        transformers.utils.logging.disable_progress_bar()
        self.model = transformers.AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False).float()
        trained_on = _settings(name, "preprocessor_config.json")
        self.side = side or trained_on["crop_size"]["height"]
        if self.side % (patch := self.model.config.patch_size):
            raise ValueError(f"its side must be a multiple of {patch}, not {self.side}")
        self.resizing = _Resizing(self.side, "bicubic", tuple(trained_on["image_mean"]), tuple(trained_on["image_std"]))

    def forward(self, images: Tensor) -> Tensor:
        assert self.resizing is not None
        return self.model(self.resizing(images)).pooler_output


class _FidelityInception(_Network):
    """torch-fidelity's port of the original FID network, which takes bytes and resizes them as TensorFlow 1 did."""

    def __init__(self, path: Path | None, side: int | None) -> None:
        from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

        super().__init__()
        self.side = FeatureExtractorInceptionV3.INPUT_IMAGE_SIZE
        if side not in (None, self.side):
            raise ValueError(f"its side is always {self.side}")
        if path is None:
            weights = torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, map_location="cpu", weights_only=True)
        else:
            try:
                weights = torch.load(path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                raise ValueError("the file is not a plain dictionary of tensors") from None
        self.is_standard = path is None or hashlib.sha256(path.read_bytes()).hexdigest().startswith(_STANDARD_HASH)
        # The package would unpickle a file without restriction, so it gets only the tensors that were safely read.
        torch.save({str(name): torch.as_tensor(values) for name, values in weights.items()}, checked := io.BytesIO())
        checked.seek(0)
        self.model = FeatureExtractorInceptionV3("inception", ["2048"], feature_extractor_weights_path=checked)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images.mul(255).round().clamp(0, 255).byte())[0]


def _settings(name: str, file: str) -> dict[str, Any]:
    """A JSON file of a model in a folder or on the Hugging Face hub."""
    import huggingface_hub

    path = Path(name, file) if Path(name).is_dir() else Path(huggingface_hub.hf_hub_download(name, file))
    return json.loads(path.read_text(encoding="utf-8"))


def _load(name: str, side: int | None) -> _Network:
    path = Path(name)
    if name == STANDARD_INCEPTION or path.is_file() or path.suffix in (".pth", ".pt"):
        return _FidelityInception(None if name == STANDARD_INCEPTION else path, side)
    if not path.is_dir() and "/" not in name:
        return _Timm(name, side)
    kind = _settings(name, "config.json").get("model_type")  # Only the transformers library writes this.
    if kind is None or kind == "timm_wrapper":
        return _Timm(f"local-dir:{name}" if path.is_dir() else f"hf-hub:{name}", side)
    if not kind.startswith("dinov2"):
        raise ValueError(f"it is a {kind} model, and not DINOv2 or one of timm's")
    return _Dinov2(name, side)


class FeatureNetwork:
    """An encoder of images, in float32. It needs the `fid` extra.

    `weights` is "dinov2", any timm model's name, a timm or DINOv2 model on the Hugging Face hub or in a folder,
    "inception" for the standard network of FID, or a file of that network's weights. Images are resized to `side`, by
    default the model's own, and standardised with the model's own statistics.
    """

    def __init__(
        self, weights: str = INCEPTION, side: int | None = None, device: torch.device | str | None = None
    ) -> None:
        if side is not None and not 1 <= side <= _LARGEST_SIDE:
            raise ValueError(f"an encoder's side must be between 1 and {_LARGEST_SIDE}, not {side}")
        self.weights, self.device = ALIASES.get(str(weights), str(weights)), runs.default_device(device)
        try:
            network = _load(self.weights, side)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # The hub's errors share no base class.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise OSError(f"cannot load the weights {self.weights}: {cause}") from error
        self._network = network.eval().requires_grad_(False).to(self.device)
        self.model, self.side, self.is_standard = network.model, network.side, network.is_standard

    @property
    def name(self) -> str:
        """To print beside a score."""
        return "the standard Inception" if self.is_standard else f"{self.weights} at {self.side} px"

    def __call__(self, images: Array, cached: bool = False, progress: bool = True) -> Tensor:
        """[N, F] on the CPU, for grey or RGB images [N, C, H, W], as uint8 or in [0, 1]. `cached` stores them."""
        images = inputs.tensor(images, "images").detach()
        if images.ndim != 4 or images.shape[1] not in (1, 3) or not len(images):
            raise ValueError(f"images must be [N, C, H, W] with 1 or 3 channels: {list(images.shape)}")
        check_scale(images, "images")
        if not cached:
            return self._features(images, progress)
        path = cache.folder("features") / f"{self._cache_key(images)}.npy"
        try:
            features = torch.from_numpy(np.load(path))
        except (OSError, ValueError, EOFError):  # It is not there yet, or it is damaged.
            features = self._features(images, progress)
            with files.replacing(path) as partial:
                np.save(partial, features.numpy())
            cache.trim(keep=path)
        cache.mark_used(path)
        return features

    @functools.cached_property
    def _network_hash(self) -> str:
        about = (_PREPROCESSING_VERSION, self._network.resizing, str(self.model), self.device.type)
        return _hash(about, list(self.model.state_dict().values()))

    def _cache_key(self, images: Tensor) -> str:
        """Of all that the features depend on."""
        return _hash((self._network_hash, images.shape, images.dtype), list(images.split(1024)))

    def _features(self, images: Tensor, progress: bool) -> Tensor:
        batches = images.split(max(1, _BATCH_PIXELS.get(self.device.type, _BATCH_PIXELS["cpu"]) // self.side**2))
        return torch.cat(
            [self._batch(batch) for batch in (terminal.track(batches, "Features") if progress else batches)]
        )

    @torch.no_grad()
    @dispatch.without_autocast
    def _batch(self, images: Tensor) -> Tensor:
        white = 255 if images.dtype == torch.uint8 else 1
        images = images.to(self.device, torch.float32) / white
        # A copy, since a class token is a view that would keep all the other tokens in memory.
        return self._network(images.expand(-1, 3, -1, -1)).to("cpu", copy=True)


def _hash(about: object, tensors: list[Tensor]) -> str:
    digest = hashlib.sha256(repr(about).encode())
    for tensor in tensors:
        digest.update(tensor.contiguous().flatten().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()[:24]


def as_fid28(images: Array) -> Tensor:
    """The central 28x28, each stretched to the full range, which is how the LAPGAN authors released their samples."""
    if min(images.shape[2:]) < 28:
        raise ValueError(f"FID-28 needs images of at least 28x28, not {images.shape[2]}x{images.shape[3]}")
    images = centre_crop(inputs.tensor(images, "images"), (28, 28)).contiguous()
    images = images if images.is_floating_point() else images / 255
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=_LEAST_CONTRAST)
