"""From the caller's data to micro-batches: readers, checks, the order of rows, prefetching."""
