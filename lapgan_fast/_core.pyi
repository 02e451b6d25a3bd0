"""The native core. Addresses are integers, and nothing here checks them: lapgan_fast validates first."""

from collections.abc import Sequence
from typing import Any

def instruction_sets() -> list[str]: ...
def current_level() -> int: ...
def set_level(level: int, /) -> None: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...

class Table:
    def __init__(self, inputs: int, outputs: int, width: int, first: int, length: int, weights: int, /) -> None: ...

class StretchedTable:
    def __init__(self, table: Table, seam: int, period: int, advance: int, repeats: int, /) -> None: ...

class Slot:
    def __init__(self, dtype: int, size: Sequence[int], strides: Sequence[int], one_channel: bool, /) -> None: ...

class Layout:
    def __init__(
        self,
        slots: list[Slot],
        inputs: int,
        external: int,
        outer: int,
        inner: int,
        channels: int,
        wide: bool,
        round: bool,
        per_item: bool,
        epsilon: float,
        /,
    ) -> None: ...

class Step:
    def __init__(
        self,
        tables: list[StretchedTable],
        source: int,
        base: int,
        mask: int,
        target: int,
        a: float,
        b: float,
        finish: int,
        weight: float,
        stage: int,
        /,
    ) -> None: ...

class Plan:
    def __init__(self, layout: Layout, steps: list[Step], /) -> None: ...
    def run(self, addresses: list[int], gains: int, losses: int, threads: int, /) -> None: ...

MOST_PLANE_BYTES: int

class PlaneStep:
    def __init__(
        self,
        rows: Sequence[int],
        columns: Sequence[int],
        source: int,
        base: int,
        mask: int,
        target: int,
        a: float,
        b: float,
        weight: float,
        identity: bool,
        finish: int,
        /,
    ) -> None: ...

class PlaneProgram: ...

def plane_program(layout: Layout, steps: list[PlaneStep], /) -> PlaneProgram | None: ...
def run_planes_on_host(
    program: PlaneProgram, addresses: list[int], gain: int, scores: int, threads: int, /
) -> None: ...

class _Cuda:
    def trouble(self, device: int, /) -> str: ...
    def launch(
        self, program: PlaneProgram, addresses: list[int], gain: int, scores: int, device: int, stream: int, /
    ) -> None: ...

cuda: _Cuda  # only in a build with nvcc

class Matrix:
    def __init__(
        self, address: int, dtype: int, rows: int, columns: int, row_stride: int, column_stride: int, /
    ) -> None: ...

def scan(x: Matrix, y: Matrix, threads: int, /, **fields: Any) -> bool: ...
def invert_cholesky(matrix: int, size: int, /) -> None: ...
def product(left: Matrix, centre: int, right: Matrix, out: int, norms: int, threads: int, /) -> None: ...
def grouped_distances(x: Matrix, y: Matrix, out: int, threads: int, /) -> None: ...
def pull(
    x: Matrix, y: Matrix, runs: int, i: int, starts: int, j: int, weight: int, out: int, threads: int, /
) -> None: ...
def checksums(y: Matrix, keys: int, out: int, threads: int, /) -> None: ...

class Stage:
    def __init__(
        self,
        convolves: bool,
        transposed: bool,
        geometry: Sequence[int],
        normalises: bool,
        stored_statistics: bool,
        epsilon: float,
        momentum: float,
        slope: float,
        rows: int,
        channels: int,
        /,
    ) -> None: ...

class Chain:
    tape_size: int
    def __init__(self, stages: list[Stage], groups: int, /) -> None: ...
    def forward(self, maps: int, tensors: list[int], tape: int, out: int, bfloat16: bool, threads: int, /) -> None: ...
    def backward(
        self,
        maps: int,
        tensors: list[int],
        tape: int,
        out: int,
        grad_out: int,
        grad_maps: int,
        gradients: list[int],
        bfloat16: bool,
        threads: int,
        /,
    ) -> None: ...
