"""The kNN graph, k-means, splits and joins, and the tree of types, in NumPy."""
