"""Split a video along time into fast and slow changes, and show each band of its middle frame.

python examples/video_pyramid.py clip.avi bands.png
"""

import sys

import cv2
import numpy as np

import lapgan_fast as lf

MOST_FRAMES = 128
LEVELS = 5

capture = cv2.VideoCapture(sys.argv[1])
frames = []
while len(frames) < MOST_FRAMES:
    has_frame, frame = capture.read()
    if not has_frame:
        break
    frames.append(frame)
video = np.stack(frames)  # [T, H, W, C], uint8

# Band i holds what changes within about 2^(i + 1) frames, and the low-pass the background.
*bands, background = lf.laplacian_pyramid(video, LEVELS, dims=0)
rebuilt = lf.reconstruct([*bands, background], dims=0)
print(f"Rebuilt {len(video)} frames", "exactly" if np.array_equal(rebuilt, video) else "with errors")

# All three axes at once give a smaller and shorter clip.
print("Reduced in time and space to", lf.pyr_down(video, dims=(0, 1, 2)).shape)

# Bands have both signs, so they are shown around mid-grey.
pictures = [128 + band[len(band) // 2] for band in bands] + [background[len(background) // 2]]
sheet = np.vstack([np.hstack(pictures[:3]), np.hstack(pictures[3:])])
cv2.imwrite(sys.argv[2], sheet.clip(0, 255).astype(np.uint8))
