"""Rule resources, in every spelling, to one frozen `Request`."""
