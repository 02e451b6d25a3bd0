"""Fuse exposures of one scene (Mertens, Kautz and Van Reeth 2007), and compare with OpenCV's MergeMertens.

python examples/exposure_fusion.py dark.jpg middle.jpg bright.jpg fused.png
"""

import sys
import timeit

import cv2
import numpy as np

import lapgan_fast as lf

*paths, out = sys.argv[1:]
photos = [cv2.imread(path) for path in paths]


def quality(image: np.ndarray) -> np.ndarray:
    """Return each pixel's weight [H, W]: its contrast times its saturation, both as OpenCV measures them."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    contrast = np.abs(cv2.Laplacian(grey, cv2.CV_32F))
    colour = cv2.transform(image, np.eye(3) - 1 / 3)  # each channel minus the mean of the three
    saturation = cv2.sqrt(cv2.transform(colour * colour, np.ones((1, 3))))
    return contrast * saturation + 1e-12


def fuse() -> np.ndarray:
    images = [photo.astype(np.float32) * np.float32(1 / 255) for photo in photos]
    levels = int(np.log2(min(images[0].shape[:2])))
    weights = [quality(image)[:, :, None] for image in images]
    return lf.blend(images, weights, levels, dims=(0, 1))


def fuse_with_opencv() -> np.ndarray:
    return cv2.createMergeMertens(contrast_weight=1, saturation_weight=1, exposure_weight=0).process(photos)


fused = fuse()
cv2.imwrite(out, (255 * fused).round().clip(0, 255).astype(np.uint8))
difference = 255 * np.abs(fused - fuse_with_opencv())
ours, theirs = (np.median(timeit.repeat(job, number=1, repeat=7)) for job in (fuse, fuse_with_opencv))
print(f"Differs from OpenCV by {difference.mean():.4f} grey levels on average, and by {difference.max():.4f} at most")
print(f"{1000 * ours:.1f} ms, against OpenCV's {1000 * theirs:.1f} ms")
