"""Pure functions that fit jobs to a site, size allocations and find room in them."""
