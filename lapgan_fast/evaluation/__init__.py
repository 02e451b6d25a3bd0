"""Scores of generated images. Images are floats [N, C, H, W] in [0, 1], from any model."""
