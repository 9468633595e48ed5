"""Starts a client: `python OPTIONS THIS_FILE IDENTITY PROGRAM ARGUMENTS`. Any release of Python can parse this file."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 7):  # noqa: UP036
        os.execv(sys.executable, [sys.executable] + sys.argv[2:])  # noqa: RUF005

    folder = os.path.dirname(os.path.realpath(__file__))
    if sys.path[0] == folder:
        del sys.path[0]
    # The package is made known by hand, since the folder above it holds the libraries of another environment.
    package = type(sys)("snakemake_gpu_executor")
    package.__path__ = [os.path.dirname(folder)]
    sys.modules[package.__name__] = package

    from snakemake_gpu_executor.resident import client

    client.main(sys.argv[1], sys.argv[2:])
