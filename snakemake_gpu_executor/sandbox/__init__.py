"""A private Slurm cluster with real daemons and stand-in GPUs, for tests and `snakemake-gpu sandbox`.

Terms
-----
sandbox   One such cluster. Each of its nodes is a slurmd on this machine.
folder    The temporary folder with a sandbox's configuration, state and logs.
confine   To hold jobs to their devices and memory with cgroups, as most sites do.

Invariants
----------
- Every daemon listens on loopback only.
- Sandboxes may run side by side: each has its own folder, ports, key and cgroups.
- Leaving a sandbox ends its processes, and no others, and removes its folder.

Modules
-------
config   The description of a cluster, and Slurm's configuration files for it.
daemons  Starts and stops the daemons.
cgroups  The cgroups of a sandbox that confines jobs.
"""
