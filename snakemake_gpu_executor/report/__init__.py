"""A run's record, read from its journal, and the HTML report made of it."""
