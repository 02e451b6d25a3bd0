import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lapgan_fast as lf


def test_onnx_runtime_alone_draws_the_same_images(trained, cli, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    cli("export", trained, "--out", path := tmp_path / "new" / "model.onnx")
    session, cascade = onnxruntime.InferenceSession(path), lf.load(trained, device="cpu")
    about = json.loads(session.get_modelmeta().custom_metadata_map["lapgan_fast"])
    assert about["classes"] == ["red", "wet blue"] and about["noise"] == {"noise_0": "normal", "noise_1": "normal"}
    for count in (1, 5):
        noises, labels = [level_model.noise(count) for level_model in cascade.levels], torch.arange(count) % 2
        (images,) = session.run(
            None, {"noise_0": noises[0].numpy(), "noise_1": noises[1].numpy(), "labels": labels.numpy()}
        )
        np.testing.assert_allclose(images, cascade(noises, labels)[0].clamp(0, 1).detach(), atol=1e-5)
    assert images.std() > 0.1 and [*path.parent.iterdir()] == [path]
    assert not any(
        str(folder).encode() in path.read_bytes() for folder in (Path(lf.__file__).parent, sys.prefix, trained)
    )


def test_a_folder_is_small_samples_alike_and_names_no_path(trained, shapes_file, cli, tmp_path):
    cli("export", trained, "--out", shared := tmp_path / "shared")
    assert sorted(path.name for path in shared.iterdir()) == ["level-0.safetensors", "level-1.safetensors", "run.json"]
    assert not any(shapes_file.parent.name.encode() + b"/" in path.read_bytes() for path in shared.iterdir())
    assert 6 * (shared / "level-1.safetensors").stat().st_size < (trained / "level-1.safetensors").stat().st_size
    torch.testing.assert_close(*(lf.load(run).sample(8, seed=0) for run in (shared, trained)), atol=0.01, rtol=0)
    for taken in (shared, trained, trained / "run.json"):
        assert str(taken) in cli("export", trained, "--out", taken, fails=True)


def test_the_version(cli):
    assert cli("--version") == f"lapgan-fast {lf.__version__}\n" and lf.__version__[0].isdigit()
