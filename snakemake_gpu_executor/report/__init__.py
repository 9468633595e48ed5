"""A run's history, read from its journal, and the HTML report made of it."""
