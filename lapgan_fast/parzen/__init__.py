"""Parzen windows: log-densities under a mixture of Gaussians, without the matrix of all distances.

These words have one meaning throughout the package.

- The queries `x` are [M, D] and the samples `y` are [N, D]. `i` indexes queries and `j` samples. S counts bandwidths.
- A distance is always a squared one.
- A pair is a query and a sample. Its term is the log of what that sample adds to that query's density (`terms.Terms`).
- A query's peak is its largest term, and a floor is any lower bound of the peak.
- A pair matters if its term is within the window, a number of nats, of the peak. The others may be dropped.
- To screen pairs is to rule out most of them with a cheap lower bound of the distance, made from codes of the rows.
- To refine a pair is to compute its distance by direct differences.
- A tile is a block of distances from a matrix product. A distance in it is trusted if it needs no refining.
"""
