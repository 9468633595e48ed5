"""The only code that touches Snakemake's jobs, DAG and scheduler."""
