"""Folders of plain pictures that are told apart by their red."""

from PIL import Image


def fill(folder, values, size=(20, 20)):
    folder.mkdir(parents=True, exist_ok=True)
    for value in values:
        Image.new("RGB", size, (value, 0, 0)).save(folder / f"{value}.png")


def reds(images):
    return images.tensor()[:, 0, 0, 0].mul(255).round().int().tolist()
