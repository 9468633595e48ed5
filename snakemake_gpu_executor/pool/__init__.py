"""The life cycle of jobs and allocations: events in, actions out. Size and place are the policy's to decide."""
