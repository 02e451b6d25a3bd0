"""Triton kernels. They only loop: tables, bounds and plans come from lapgan_fast."""
