"""Models that hold our ops, in graphs that run without this package."""

import io
import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import lapgan_fast as lf


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Conv2d(3, 3, 3, padding=1)
        self.loss = lf.LaplacianLoss(1, norm="charbonnier", reduction="none")

    def forward(self, x):
        *bands, low = lf.laplacian_pyramid(x, 2)
        y = lf.reconstruct([*map(self.mix, bands), low])
        share = x[:, :1]
        return (
            lf.pyr_up(lf.pyr_down(y, 5, filter="lapgan"), dims=(1, 3), filter="linear"),
            lf.gaussian_pyramid((255 * x).to(torch.uint8), 1)[1].float(),
            lf.blend([x, y], [share, 1 - share], 1, valid=[None, share < 0.9]),
            self.loss(y, x),
            lf.laplacian_loss(y, x, 1, mask=share > 0.2),
        )


EXAMPLE, OTHER_BATCH, LARGER = torch.rand(2, 3, 7, 8), torch.rand(5, 3, 7, 8), torch.rand(2, 3, 8, 10)
BATCH = [{0: torch.export.Dim("batch")}]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_agrees_on_any_batch(dynamo, tmp_path):
    model, path = Model().eval(), tmp_path / "model.onnx"
    batch = {"dynamic_shapes": BATCH} if dynamo else {"dynamic_axes": {"x": [0]}}
    torch.onnx.export(model, (EXAMPLE,), path, input_names=["x"], dynamo=dynamo, **batch)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for x in (OTHER_BATCH, OTHER_BATCH[:1]):
        assert_close([*map(torch.from_numpy, session.run(None, {"x": x.numpy()}))], model(x))


def test_an_exported_program_loads_without_this_package(tmp_path):
    model = Model()
    with lf.backend("reference"):
        torch.export.save(torch.export.export(model, (EXAMPLE,), dynamic_shapes=BATCH), tmp_path / "model.pt2")
    torch.save([OTHER_BATCH, model(OTHER_BATCH)], tmp_path / "truth.pt")
    script = (
        "import sys, torch; sys.modules['lapgan_fast'] = None; x, expected = torch.load('truth.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x), expected)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_takes_any_batch_and_refuses_other_sizes():
    model, file = Model(), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, EXAMPLE), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "lapgan_fast::" not in str(traced.inlined_graph)
    assert_close(traced(OTHER_BATCH), model(OTHER_BATCH))
    with pytest.raises(RuntimeError, match="split_with_sizes"):
        traced(LARGER)
