"""The life cycle of jobs and allocations: events in, actions out, the clock given."""
