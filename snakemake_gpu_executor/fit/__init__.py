"""Fits a request to a cluster."""
