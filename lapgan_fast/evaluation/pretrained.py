"""Loading pretrained networks from three libraries, each with the preprocessing that it was trained with.

The libraries belong to the `fid` extra and are slow to import, so each is imported only when it is needed.
"""

import hashlib
import io
import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

_STANDARD_INCEPTION = "inception"  # the name of the weights that published FIDs use
# The SHA-256 of the file of those weights starts with this, and the file's name ends with it.
_STANDARD_INCEPTION_HASH = "6726825d"


@dataclass(frozen=True)
class _Resizing:
    """Resizes images in [0, 1] to a square, and standardises them. It never crops, since the whole image is judged.

    Its repr is part of the key of cached features, so renaming the class or a field makes users encode anew.
    """

    side: int
    mode: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __call__(self, images: Tensor) -> Tensor:
        # Antialiasing gives Pillow's results. Without it, a large image would keep detail that a smaller copy lacks.
        antialias = self.mode == "bicubic" or max(images.shape[2:]) > self.side
        images = interpolate(images, (self.side, self.side), mode=self.mode, antialias=antialias)
        if self.mode == "bicubic":  # This filter overshoots at edges.
            images = images.clamp(0, 1)
        mean = images.new_tensor(self.mean)[:, None, None]
        deviation = images.new_tensor(self.deviation)[:, None, None]
        return ((images - mean) / deviation).contiguous(memory_format=torch.channels_last)


class PretrainedNetwork(nn.Module):
    """Maps images [B, 3, H, W] in [0, 1] to features [B, F]."""

    model: Any  # the library's own module
    side: int  # of the images that the model sees
    resizing: _Resizing | None = None  # None if the model resizes images itself
    is_standard = False  # whether it gives the FID that papers print


class _TimmNetwork(PretrainedNetwork):
    """Any model of timm, without its classifier."""

    resizing: _Resizing

    def __init__(self, name: str, side: int | None) -> None:
        import timm

        super().__init__()
        self.model = timm.create_model(name, pretrained=True, num_classes=0)
        self.model.to(memory_format=torch.channels_last)
        config = self.model.pretrained_cfg
        if side is None or config.get("fixed_input_size"):
            side = config["input_size"][-1]
        self.side = side
        # Every version of FID enlarges images bilinearly for Inception, whatever timm's settings say.
        is_bicubic = config.get("interpolation") == "bicubic" and config.get("architecture") != "inception_v3"
        mode = "bicubic" if is_bicubic else "bilinear"
        self.resizing = _Resizing(side, mode, mean=tuple(config["mean"]), deviation=tuple(config["std"]))

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.resizing(images))


class _Dinov2Network(PretrainedNetwork):
    """DINOv2 from transformers. The features are its class token after the last norm."""

    resizing: _Resizing

    def __init__(self, name: str, side: int | None) -> None:
        import transformers

        super().__init__()
        transformers.utils.logging.disable_progress_bar()
        self.model = transformers.AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False).float()
        config = _read_json(name, "preprocessor_config.json")
        self.side = side or config["crop_size"]["height"]
        patch_size = self.model.config.patch_size
        if self.side % patch_size:
            raise ValueError(f"its side must be a multiple of {patch_size}, not {self.side}")
        self.resizing = _Resizing(
            self.side, "bicubic", mean=tuple(config["image_mean"]), deviation=tuple(config["image_std"])
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.resizing(images)).pooler_output


class _FidelityInception(PretrainedNetwork):
    """torch-fidelity's port of the original FID network, which takes bytes and resizes them as TensorFlow 1 did.

    With no path, the standard weights are downloaded.
    """

    def __init__(self, path: Path | None, side: int | None) -> None:
        from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

        super().__init__()
        self.side = FeatureExtractorInceptionV3.INPUT_IMAGE_SIZE
        if side not in (None, self.side):
            raise ValueError(f"its side is always {self.side}")
        if path is None:
            weights = torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, map_location="cpu", weights_only=True)
            self.is_standard = True
        else:
            try:
                weights = torch.load(path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                raise ValueError("the file is not a plain dictionary of tensors") from None
            self.is_standard = hashlib.sha256(path.read_bytes()).hexdigest().startswith(_STANDARD_INCEPTION_HASH)

        # The package would unpickle a file without restriction, so it gets only the tensors that were safely read.
        safe_file = io.BytesIO()
        torch.save({str(name): torch.as_tensor(values) for name, values in weights.items()}, safe_file)
        safe_file.seek(0)
        self.model = FeatureExtractorInceptionV3("inception", ["2048"], feature_extractor_weights_path=safe_file)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.mul(255).round().clamp(0, 255).byte()
        (features,) = self.model(pixels)
        return features


def _read_json(model_name: str, file_name: str) -> dict[str, Any]:
    """Read a JSON file of a model that is in a folder or on the Hugging Face hub."""
    import huggingface_hub

    if Path(model_name).is_dir():
        path = Path(model_name, file_name)
    else:
        path = Path(huggingface_hub.hf_hub_download(model_name, file_name))
    return json.loads(path.read_text(encoding="utf-8"))


def load_network(name: str, side: int | None) -> PretrainedNetwork:
    """Load the network that `name` stands for, with whichever library can read it."""
    path = Path(name)
    if name == _STANDARD_INCEPTION:
        return _FidelityInception(None, side)
    if path.is_file() or path.suffix in (".pth", ".pt"):
        return _FidelityInception(path, side)
    if not path.is_dir() and "/" not in name:
        return _TimmNetwork(name, side)

    # It is a folder or a repository on the hub. Only the transformers library writes a model type there.
    model_type = _read_json(name, "config.json").get("model_type")
    if model_type in (None, "timm_wrapper"):
        return _TimmNetwork(f"local-dir:{name}" if path.is_dir() else f"hf-hub:{name}", side)
    if not str(model_type).startswith("dinov2"):
        raise ValueError(f"it is a {model_type} model, and not DINOv2 or one of timm's")
    return _Dinov2Network(name, side)
