"""The vocabulary: requests, sites, jobs and allocations. It does no I/O and decides nothing."""
