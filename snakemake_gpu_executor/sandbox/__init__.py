"""A private Slurm cluster on loopback, with real daemons and stand-in GPUs."""
