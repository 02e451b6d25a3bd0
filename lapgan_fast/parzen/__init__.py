"""Parzen-window densities: screen with a bound, refine what may matter, reduce online."""
