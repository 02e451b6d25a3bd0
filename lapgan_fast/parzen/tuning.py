"""Numbers that only affect speed and memory. Any other values give results within the same contract.

Costs are in the time of one float32 multiply-add of a large product. They were fitted to profiles of CIFAR-10's
pixels and embeddings on two AVX2 cores. The loops' own sizes are in csrc/parzen/tuning.h and in each back end.
"""

from lapgan_fast import _core

# The entries of a projected code that every pair is screened with. The rest of the code is its tail.
HEAD: int = _core.parzen.HEAD

# Up to this many dimensions, direct differences cost no more than a product, and they never cancel.
DIRECT_DIMENSIONS = 8
# Up to this many queries, a call's time is that of reading each sample once, so no product can shorten it.
FEW_QUERIES = 6
# A job has M * N * D differences. Up to this many, setting up tiles takes longer than refining every pair.
TINY_JOB = 4096
# Up to this many differences, float64 costs nothing that a caller would notice.
SMALL_JOB = 2**15

# The cost of a pair in a tile, beyond its product: finding the nearest, and at each bandwidth an exponential.
TILE_COST = 20
# The cost of a pair in a screen, beyond its product: one comparison.
COMPARISON_COST = 10
# The cost of a pair that passes the head of a projected code: for each entry of the code, and for handling the pair.
TAIL_ENTRY_COST = 4
TAIL_PAIR_COST = 200
# The cost of refining a pair: for each dimension, and for handling the pair.
REFINEMENT_DIMENSION_COST = 4
REFINEMENT_PAIR_COST = 500
# The cost of rounding one value to a byte, which is mostly that of reading it.
QUANTISING_COST = 40
# The cost of fitting and probing a basis is FIT_COST * width^2 * D, plus FIT_OVERHEAD for its many small calls.
FIT_COST = 120
FIT_OVERHEAD = 6e8
# The share of pairs that pass a projection's screen when it does well.
GOOD_PASSING_SHARE = 0.01
# The cost of a probe, most of which is the overhead of its torch calls.
PROBE_COST = 5e7

# A probe takes this many queries against its pilot, which is a subset of the samples. A larger probe estimates the
# costs better, and takes longer.
PROBE_QUERIES = 16
SAMPLES_PER_PILOT_ROW = 8  # The pilot has one sample in this many, within the next three limits.
LEAST_PILOT = 128
MOST_PILOT = 1024
MOST_PILOT_VALUES = 2**23
# The search for a bandwidth starts from the nearest neighbours of this many queries.
STARTING_QUERIES = 32
# The centre is the mean of this many samples, which adds under 2% to the centred squared norms.
CENTRE_ROWS = 64
# Flat images would make all of a product's terms equal, so that their roundings add up instead of cancelling. The
# centre is therefore moved by this share of the spread, differently in each dimension.
CENTRE_JITTER = 0.02

# Below these sizes no projection repays its fitting.
LEAST_PROJECTED_QUERIES = 200
LEAST_PROJECTED_SAMPLES = 1500
LEAST_PROJECTED_DIMENSIONS = 192
# Wider codes leave fewer pairs but take longer to make. Each width maps to the fewest queries and samples it is for.
CODE_WIDTHS = {64: 0, 128: 800, 256: 4000}
# A code has at most one entry for this many dimensions, or screening would cost nearly as much as a dense product.
DIMENSIONS_PER_CODE_ENTRY = 4
# A basis is fitted to this many samples for each of its directions. More give a tighter bound, and take longer.
FITTED_PER_DIRECTION = 12
# With fewer dimensions, an integer projection saves less than rounding the rows and whitening their codes costs.
LEAST_BYTE_PROJECTED_DIMENSIONS = 1536
# A GPU tries a screen of rounded rows with no probe. Below these sizes, rounding the samples and reading the product
# twice would take as long as dense tiles. They are estimates from the bytes moved, and have not been timed.
LEAST_QUANTISED_QUERIES = 4000
LEAST_QUANTISED_DIMENSIONS = 256
# A rough basis, fitted to this many samples for each direction, tells quickly whether a good one is worth fitting.
ROUGH_FITTED_PER_DIRECTION = 4
# It is not, if more than this share of pairs passes the rough one's screen.
HOPELESS_SHARE = 0.75
# A bound from rounded rows gives up this share of a distance to cover their errors. The best share is about the
# sum of two rows' errors over the distance between them.
QUANTISATION_SLACK = 1 / 64

# Preparation keeps codes of samples with at least this many values. Smaller sets are quicker to read at each call.
LEAST_PREPARED_VALUES = 2**21
# Rows are encoded in pieces of this many values, which stay in the last cache between the steps.
ENCODED_VALUES = 2**23
# Without preparation, codes that would take more bytes than this are made chunk by chunk and dropped.
MOST_KEPT_CODE_BYTES = 2**26
# Values in one chunk of samples that must be copied to the queries' device, or rounded to bytes.
MOST_COPIED_VALUES = 2**26
# The forward pass keeps up to this many pairs for each query, so that backward need not look for them again.
KEPT_PAIRS_PER_QUERY = 64
LEAST_KEPT_PAIRS = 2**16  # A call with few queries may still keep this many, which take little memory.
# Backward takes those pairs in chunks whose queries, and whose samples, have this many values.
KEPT_CHUNK_VALUES = 2**24

# With fewer queries than this, the samples are cut in segments so that all threads have work.
SEGMENTED_QUERIES = 512
MOST_SEGMENTS = 16
# A screen prunes less in each segment, so it is cut only for fewer queries, and in fewer segments.
SEGMENTED_SCREEN_QUERIES = 32
MOST_SCREEN_SEGMENTS = 8
# A segment has at least this many samples, because each one sets up its queries again and must be merged.
LEAST_SEGMENT = 1000
