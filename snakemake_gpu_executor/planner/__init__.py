"""Decides what to start, request and give back. Pure: `decide.decide` turns a snapshot into a plan."""
