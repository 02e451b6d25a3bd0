// Constants that only affect speed. Any other values give results within the same contract.
#pragma once

#include "runtime.h"

namespace lf {

// The entries of a projected code that every pair is screened with. It is a multiple of every vector's width.
constexpr int kHead = 32;
// Samples in one tile. With a panel of queries it stays in the first cache, and every kStack divides half of it.
constexpr Index kTallestTile = 240;
// An integer product walks this many 32-bit lanes of a row at a time, which keeps a panel in the first cache.
constexpr Index kIntegerSlice = 256;
// Samples whose heads are screened before their tails are.
constexpr Index kScreenBatch = 48;
// Doubtful pairs that one query may put off, in the hope that a better sample rules them out.
constexpr int kMostWaiting = 512;
// The rows of a product's right factor that are packed at once.
constexpr Index kWidestPacking = 512;
// Values that make a task worth handing to a thread.
constexpr Index kValuesPerTask = 65536;

}  // namespace lf
