"""A run's story for people and tools: its events, their writer and their reader."""
