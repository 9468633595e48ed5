"""Threads and I/O around the pool: it feeds the pool with events and carries out its actions."""
