"""Multi-band blending of 8-bit HWC pictures beside the blender of OpenCV's stitcher."""

from typing import Any

import cv2
import numpy as np
import pytest
import torch
from race import peak_bytes

import lapgan_fast as lf

LEVELS = 5
# name: the number of pictures, their height and their width
CASES = {"2 of 480x640": (2, 480, 640), "2 of 1080x1920": (2, 1080, 1920), "6 of 1501x2001": (6, 1501, 2001)}

pytestmark = pytest.mark.usefixtures("recycled_memory")


def with_opencv(pictures: list[np.ndarray], masks: list[np.ndarray], weight_type: int) -> np.ndarray:
    blender = cv2.detail.MultiBandBlender(0, LEVELS, weight_type)
    blender.prepare((0, 0, *masks[0].shape[::-1]))
    for picture, mask in zip(pictures, masks):
        blender.feed(picture, mask, (0, 0))
    return cv2.convertScaleAbs(blender.blend(None, None)[0])


@pytest.mark.parametrize("case", CASES)
def test_blend(compare: Any, benchmark: Any, case: str) -> None:
    count, height, width = CASES[case]
    pictures = list(np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8))
    strips = np.broadcast_to(np.arange(width) * count // width, (height, width))
    masks = [np.where(strips == index, 255, 0).astype(np.uint8) for index in range(count)]
    cv2.setNumThreads(torch.get_num_threads())
    jobs = {
        "ours": lambda: lf.blend(pictures, [mask[:, :, None] for mask in masks], LEVELS, dims=(0, 1)),
        "OpenCV, float weights": lambda: with_opencv(pictures, masks, cv2.CV_32F),
        "OpenCV, integer weights": lambda: with_opencv(pictures, masks, cv2.CV_16S),
    }
    compare(jobs, rounds=5)
    benchmark.extra_info["peak_bytes"] = {name: peak_bytes(job) for name, job in jobs.items()}
