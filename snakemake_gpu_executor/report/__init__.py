"""The HTML report of a run, and its advice."""
