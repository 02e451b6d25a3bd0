"""Draws docs/images/pyramid.jpg from the two photos that scikit-learn ships."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_images

import lapgan_fast as lf

temple, flower = (torch.tensor(photo[20:404, 130:514]).movedim(-1, 0) / 255 for photo in load_sample_images().images)
*bands, low = lf.laplacian_pyramid(temple, 3)
stacked, top = torch.ones(3, 384, 576), 0
stacked[:, :, :384] = 0.5 + 2 * bands[0]
for level in [0.5 + 2 * bands[1], 0.5 + 2 * bands[2], low]:
    side = level.shape[-1]
    stacked[:, top : top + side, 384 : 384 + side], top = level, top + side
left = (torch.arange(384) < 192).float()
panels = {
    "laplacian_pyramid(x, 3)": stacked,
    "blend, 0 levels": lf.blend([temple, flower], [left, 1 - left], 0),
    "blend, 5 levels": lf.blend([temple, flower], [left, 1 - left], 5),
}
figure = Figure(figsize=(10, 3.2), layout="constrained")
for axes, (title, image) in zip(figure.subplots(1, 3, width_ratios=[3, 2, 2]), panels.items()):
    axes.imshow(image.clamp(0, 1).movedim(0, -1))
    axes.set_title(title)
    axes.set_axis_off()
figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "pyramid.jpg", pil_kwargs={"quality": 88})
