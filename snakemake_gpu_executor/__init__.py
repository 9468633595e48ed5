"""Packs Snakemake's GPU jobs into shared allocations. Every module here is private."""
