// Constants that only affect speed. Any other values give results within the same contract.
#pragma once

#include "runtime.h"

namespace lf {

// The entries of a projected code that every pair is screened with. It is a multiple of every vector's width.
constexpr int kHead = 32;
// Samples in one tile. With a panel of queries it stays in the L1 cache, and every kStack divides half of it.
constexpr Index kTallestTile = 240;
// An integer product walks this many 32-bit lanes of a row at a time, which keeps a panel in the L1 cache.
constexpr Index kIntegerSlice = 256;
// A projected screen takes the heads of this many samples, and then the tails of the pairs that passed. A larger batch
// keeps the product busier, but learns later of a better sample that would rule more out.
constexpr Index kScreenBatch = 48;
// One query may put off refining this many pairs, in the hope that a better sample rules them out. More would save
// refinements, and take more memory.
constexpr int kMostWaiting = 512;
// This many rows of a product's right factor are packed at once. More would read the left factor fewer times, and take
// more of the cache.
constexpr Index kWidestPacking = 512;
// The left rows in one task of a product. Small tasks share a short factor among the threads, and large ones set up
// their buffers less often.
constexpr Index kSmallProductTask = kTallestTile / 2;
constexpr Index kLargeProductTask = 4 * kTallestTile;
constexpr Index kManyProductRows = 32 * kTallestTile;  // A left factor with more rows takes the large tasks.
// A product of rows that are longer than this halves the height of its tiles, so that its copy of them stays in cache.
constexpr Index kLongRow = 64;
// A task has about this many values, so that handing it to a thread costs little beside its work.
constexpr Index kValuesPerTask = 65536;

}  // namespace lf
