"""All that imports Snakemake itself, or knows its private names. A new Snakemake should need changes here alone."""
