import pytest
from matplotlib.figure import Figure


@pytest.fixture(autouse=True)
def _plots_are_not_rendered(request, monkeypatch):
    """Rendering losses.png takes longer than a few steps of training. It is still plotted, but saved as an empty file.

    Tests that ask for `rendered_plots` get the real picture, and so does the run of the `trained` fixture.
    """

    class Unrendered(Figure):
        def savefig(self, path):
            path.touch()

    if "rendered_plots" not in request.fixturenames:
        monkeypatch.setattr("lapgan_fast.training.plots.Figure", Unrendered)


@pytest.fixture
def rendered_plots():
    pass
