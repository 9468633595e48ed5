"""LSF: allocations through bsub or pythonlsf, further hosts through blaunch."""
