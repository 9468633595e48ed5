"""No scheduler: this machine, or an allocation that is already there."""
