"""What Snakemake calls: the executor, its settings, and the way from Snakemake's jobs to ours."""
