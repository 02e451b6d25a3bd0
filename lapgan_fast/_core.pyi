"""The types of the native core. The comments name the C++ source that describes each group.

Memory is passed as integer addresses. Most calls do not check them, because lapgan_fast validates its inputs first.
"""

from collections.abc import Sequence

# csrc/runtime.h. An instruction set is given by its position in the list of them.
def instruction_sets() -> list[str]: ...
def current_instruction_set() -> int: ...
def set_instruction_set(position: int, /) -> None: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...

# csrc/scores/histograms.cpp
def count_values(
    values: int, origins: int, counts: int, rows: int, columns: int, bins: int, sign: int, threads: int, /
) -> None: ...
def take_areas(counts: int, areas: int, rows: int, bins: int, threads: int, /) -> None: ...

# csrc/pyramid: the pyramids' loops on the CPU.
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
        in_float64: bool,
        rounds: bool,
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
        base_scale: float,
        product_scale: float,
        finish: int,
        weight: float,
        stage: int,
        /,
    ) -> None: ...

class Plan:
    def __init__(self, layout: Layout, steps: list[Step], /) -> None: ...
    def run(self, addresses: list[int], grad_loss: int, losses: int, threads: int, /) -> None: ...

# csrc/cuda: the pyramids' CUDA kernel, and its body on host threads for tests.
MOST_SHARED_BYTES: int
MOST_STAGE_SLOTS: int
MOST_STAGE_STEPS: int

class PlaneAxis:
    def __init__(self, spans: int, weights: int, taps: int, inputs: int, outputs: int, /) -> None: ...

class PlaneStep:
    def __init__(
        self,
        rows: PlaneAxis,
        columns: PlaneAxis,
        source: int,
        base: int,
        mask: int,
        target: int,
        base_scale: float,
        product_scale: float,
        weight: float,
        identity: bool,
        finish: int,
        /,
    ) -> None: ...

class StageSlot:
    def __init__(self, slot: Slot, place: tuple[int, int], shared: int, writer: int, /) -> None: ...

class PlaneStage:
    def __init__(
        self,
        layout: Layout,
        slots: list[StageSlot],
        steps: list[PlaneStep],
        down: tuple[int, int],
        across: tuple[int, int],
        between: int,
        shared_bytes: int,
        grad_loss: tuple[int, int],
        scores: tuple[int, int],
        scores_stride: int,
    ) -> None: ...

def run_planes_on_host(stage: PlaneStage, addresses: list[int], threads: int, /) -> None: ...
def run_sums_on_host(scores: int, losses: int, items: int, count: int, wide: bool, threads: int, /) -> None: ...

class _Cuda:
    def trouble(self, device: int, /) -> str: ...
    def launch(self, stage: PlaneStage, addresses: list[int], device: int, stream: int, /) -> None: ...
    def launch_sums(
        self, scores: int, losses: int, items: int, count: int, wide: bool, device: int, stream: int, /
    ) -> None: ...

cuda: _Cuda  # only in a build with nvcc

class parzen:
    """A submodule, from csrc/parzen. Unlike the rest, it checks the type and the shape of every array."""

    BYTE_ZERO: int
    FLOAT_MARGIN: float
    FLOAT_UNDERFLOW: float
    HEAD: int
    MOST_BYTE_DIMENSIONS: int
    NO_NEIGHBOUR: int
    SLICE: int

    class Array:
        def __init__(
            self, address: int, dtype: int | None, rows: int, columns: int, row_stride: int, column_stride: int, /
        ) -> None: ...

    class Trust:
        def __init__(self, worst: float, likely: float, relative: float, budget: float) -> None: ...

    class ProjectedCodes:
        def __init__(self, head: parzen.Array, tail: parzen.Array, norm: parzen.Array) -> None: ...

    class QuantisedCodes:
        def __init__(self, bytes: parzen.Array, scale: parzen.Array, norm: parzen.Array) -> None: ...

    class Scan:
        def __init__(
            self,
            x: parzen.Array,
            y: parzen.Array,
            query_precision: parzen.Array,
            sample_precision: parzen.Array | None,
            log_weight: parzen.Array | None,
            left_out: parzen.Array | None,
            floor: parzen.Array,
            window: float,
            block: int,
            segments: int,
        ) -> None: ...
        def use_direct(self, trust: parzen.Trust, /) -> None: ...
        def use_dense(self, trust: parzen.Trust, centre: parzen.Array, /) -> None: ...
        def use_bytes(self, trust: parzen.Trust, x_bytes: parzen.Array, /) -> None: ...
        def use_projected(self, x: parzen.ProjectedCodes, y: parzen.ProjectedCodes, /) -> None: ...
        def use_quantised(self, x: parzen.QuantisedCodes, y: parzen.QuantisedCodes, /) -> None: ...
        def sums(self, peak: parzen.Array, total: parzen.Array, threads: int, /) -> None: ...
        def sums_and_pairs(
            self, peak: parzen.Array, total: parzen.Array, index: parzen.Array, distance: parzen.Array, threads: int, /
        ) -> int: ...
        def neighbours(self, distance: parzen.Array, index: parzen.Array, threads: int, /) -> None: ...
        def pairs(
            self, index: parzen.Array, distance: parzen.Array, tile: parzen.Array | None, threads: int, /
        ) -> int: ...

    @staticmethod
    def integer_speedup() -> int: ...
    @staticmethod
    def invert_cholesky(matrix: Array, /) -> None: ...
    @staticmethod
    def product(left: Array, centre: Array | None, right: Array, out: Array, norms: Array, threads: int, /) -> None: ...
    @staticmethod
    def mean_and_radii(rows: Array, mean: Array, /) -> tuple[float, list[float]]: ...
    @staticmethod
    def byte_product(left: Array, right: Array, out: Array, threads: int, /) -> None: ...
    @staticmethod
    def quantise(
        rows: Array, centre: Array, bytes: Array, scale: Array, norm: Array, error: Array, threads: int, /
    ) -> None: ...
    @staticmethod
    def grouped_distances(x: Array, y: Array, out: Array, threads: int, /) -> None: ...
    @staticmethod
    def weighted_displacement(
        x: Array, y: Array, i: Array, starts: Array, j: Array, weight: Array, out: Array, threads: int, /
    ) -> None: ...
    @staticmethod
    def checksums(y: Array, keys: Array, out: Array, threads: int, /) -> None: ...

# csrc/nets: the default nets' layers on the CPU.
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
