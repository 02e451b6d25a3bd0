// The Parzen entry points: each divides its work into tasks.
#include "parzen/projected.h"
#include "parzen/quantised.h"
#include "parzen/tiles.h"

namespace lf::LF_ISA {
namespace {

Index rows_per_task(Index columns) {
  constexpr Index kCacheLineValues = 16;  // Even a shorter row costs about as much as this many values.
  return max<Index>(1, kValuesPerTask / max(columns, kCacheLineValues));
}

// Takes one block of queries over the samples from `begin` to `end`.
template <class T>
void scan_segment(const Scan& scan, QueryAccumulator<T>& queries, Index begin, Index end) {
  switch (scan.method) {
    case Method::stream:
      for (Index j = begin; j < end; ++j)
        for (Index q = 0; q < queries.count; ++q) queries.refine(q, j);
      return;
    case Method::direct:
      return scan_float_tiles<T, /*Direct=*/true>(scan, queries, begin, end);
    case Method::dense:
      return scan_float_tiles<T, /*Direct=*/false>(scan, queries, begin, end);
    case Method::bytes:
      return scan_byte_tiles(scan, queries, begin, end);
    case Method::projected:
      return ProjectedScreen<T>(scan, queries).run(begin, end);
    case Method::quantised:
      return QuantisedScreen<T>(scan, queries).run(begin, end);
  }
}

template <class T>
void scan_as(const Scan& scan, int threads) {
  const Index blocks = ceil_div(scan.x.rows, scan.block);
  parallel_for(blocks * scan.segments, threads, [&](Index task, int) {
    const Index first = task % blocks * scan.block;
    const Index segment = task / blocks;
    const Index begin = scan.y.rows * segment / scan.segments;
    const Index end = scan.y.rows * (segment + 1) / scan.segments;
    QueryAccumulator<T> queries(scan, first, min(scan.block, scan.x.rows - first), segment);
    scan_segment(scan, queries, begin, end);
    queries.refine_waiting();
  });
}

void scan(const Scan& scan, int threads) {
  scan.x.dtype == DType::f64 ? scan_as<double>(scan, threads) : scan_as<float>(scan, threads);
}

template <class T>
void product_as(const Matrix& left, const T* centre, const Matrix& right, T* out, double* norms, int threads) {
  constexpr Index P = kPanel<T>;
  const Index height = left.rows > kManyProductRows ? kLargeProductTask : kSmallProductTask;  // rows in one task
  for (Index column = 0; column < right.rows; column += kWidestPacking) {
    const Index width = min(kWidestPacking, right.rows - column);
    Packed<T> packed(width, right.columns);
    parallel_for(packed.panels, threads, [&](Index panel, int) {
      packed.fill(panel, right, column + panel * P, min(P, width - panel * P), nullptr);
    });
    parallel_for(ceil_div(left.rows, height), threads, [&](Index task, int) {
      Multiplier<T> multiplier(packed);
      const Index end = min(left.rows, (task + 1) * height);
      for (Index first = task * height; first < end; first += multiplier.height) {
        const Index rows = min(multiplier.height, end - first);
        multiplier.template run</*Differences=*/false>(left, first, rows, centre, [&](Index panel, const T* tile) {
          for (Index r = 0; r < rows; ++r)
            convert(tile + r * P, out + (first + r) * right.rows + column + panel * P, min(P, width - panel * P));
        });
        convert(multiplier.norms, norms + first, rows);
      }
    });
  }
}

void product(const Matrix& left, const void* centre, const Matrix& right, void* out, double* norms, int threads) {
  if (right.dtype == DType::f64)
    return product_as(left, static_cast<const double*>(centre), right, static_cast<double*>(out), norms, threads);
  product_as(left, static_cast<const float*>(centre), right, static_cast<float*>(out), norms, threads);
}

void byte_product(const Matrix& left, const Matrix& right, float* out, int threads) {
  constexpr Index P = kBytePanel;
  constexpr Index height = ByteMultiplier::kHeight;
  const PackedBytes packed(right, 0, right.rows);
  parallel_for(ceil_div(left.rows, height), threads, [&](Index task, int) {
    const Index first = task * height;
    const Index rows = min(height, left.rows - first);
    ByteMultiplier(packed).run(left, first, rows, [&](Index panel, const std::uint32_t* tile) {
      const auto* dots = reinterpret_cast<const std::int32_t*>(tile);
      for (Index r = 0; r < rows; ++r)
        convert(dots + r * P, out + (first + r) * right.rows + panel * P, min(P, right.rows - panel * P));
    });
  });
}

// An integer instruction multiplies kValues pairs in each lane, where a float instruction multiplies one.
int integer_speedup() {
  return with_dot([](auto dot) { return std::is_same_v<decltype(dot), PortableDot> ? 0 : decltype(dot)::kValues; });
}

void quantise(const Matrix& rows, const Matrix& centre, const RoundedRows& out, int threads) {
  const Index step = rows_per_task(rows.columns);
  parallel_for(ceil_div(rows.rows, step), threads, [&](Index task, int) {
    Memory memory;
    float* centred = reserve<float>(memory, rows.columns);
    for (Index row = task * step; row < min(rows.rows, (task + 1) * step); ++row)
      centre.dtype == DType::f64 ? quantise_row(rows, row, static_cast<const double*>(centre.data), centred, out)
                                 : quantise_row(rows, row, static_cast<const float*>(centre.data), centred, out);
  });
}

void mean_and_radii(const Matrix& rows, double* __restrict mean, double* radii) {
  for (Index start = 0; start < rows.columns; start += kStretch<double>) {
    alignas(64) double spare[kStretch<double>];
    const Index n = min(kStretch<double>, rows.columns - start);
    for (Index k = 0; k < n; ++k) mean[start + k] = 0;
    for (Index row = 0; row < rows.rows; ++row) {
      const double* values = stretch_of(rows, row, start, n, spare);
      for (Index k = 0; k < n; ++k) mean[start + k] += values[k];
    }
    for (Index k = 0; k < n; ++k) mean[start + k] /= rows.rows;
  }
  const Matrix mean_row{mean, DType::f64, 1, rows.columns, 0, 1};
  for (Index row = 0; row < rows.rows; ++row)
    radii[row] = __builtin_sqrt(squared_distance<double>(rows, row, mean_row, 0));
}

void grouped_distances(const Matrix& x, const Matrix& y, double* out, int threads) {
  const Index group = y.rows / x.rows;
  const Index step = rows_per_task(x.columns);
  const auto distance = x.dtype == DType::f64 ? squared_distance<double> : squared_distance<float>;
  parallel_for(ceil_div(y.rows, step), threads, [&](Index task, int) {
    for (Index j = task * step; j < min(y.rows, (task + 1) * step); ++j) out[j] = distance(x, j / group, y, j);
  });
}

void weighted_displacement(const Matrix& x, const Matrix& y, Index runs, const Index* i, const Index* starts,
                           const Index* j, const double* weight, double* out, int threads) {
  constexpr Index kPairsPerRun = 4;  // This is only a guess, to size the tasks.
  const Index step = ceil_div(rows_per_task(x.columns), kPairsPerRun);
  parallel_for(ceil_div(runs, step), threads, [&](Index task, int) {
    constexpr Index kPiece = 1024;  // So many values of a query, a sample and their sum fit in the L1 cache.
    alignas(64) double spare[2][kPiece];
    for (Index r = task * step; r < min(runs, (task + 1) * step); ++r)
      for (Index start = 0; start < x.columns; start += kPiece) {
        const Index n = min(kPiece, x.columns - start);
        const double* from = stretch_of(x, i[r], start, n, spare[0]);
        double* __restrict sum = out + r * x.columns + start;
        for (Index k = 0; k < n; ++k) sum[k] = 0;
        for (Index p = starts[r]; p < starts[r + 1]; ++p) {
          const double* to = stretch_of(y, j[p], start, n, spare[1]);
          for (Index k = 0; k < n; ++k) sum[k] += weight[p] * (to[k] - from[k]);
        }
      }
  });
}

void checksums(const Matrix& y, const std::uint32_t* keys, std::uint64_t* out, int threads) {
  const Index bytes = y.columns * size_of(y.dtype);
  const Index pitch = y.row_stride * size_of(y.dtype);
  const Index words = bytes / 4;
  const Index step = rows_per_task(words);
  parallel_for(ceil_div(y.rows, step), threads, [&](Index task, int) {
    for (Index j = task * step; j < min(y.rows, (task + 1) * step); ++j) {
      const unsigned char* row = static_cast<const unsigned char*>(y.data) + j * pitch;
      std::uint64_t sum = 0;
      for (Index k = 0; k < words; ++k) {
        std::uint32_t word;
        __builtin_memcpy(&word, row + 4 * k, 4);
        sum += std::uint64_t{keys[k]} * word;
      }
      // Any bytes that are left form a last word, padded with zeros.
      for (Index b = 4 * words; b < bytes; ++b) sum += std::uint64_t{keys[words]} * row[b] << 8 * (b % 4);
      out[j] = sum;
    }
  });
}

}  // namespace

extern const ParzenKernels kParzen{scan,           product,           byte_product,          integer_speedup, quantise,
                                   mean_and_radii, grouped_distances, weighted_displacement, checksums};

}  // namespace lf::LF_ISA
