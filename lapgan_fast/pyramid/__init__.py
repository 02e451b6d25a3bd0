"""Gaussian and Laplacian pyramids, as programs of one banded linear step."""
