"""The search for a form that a submit filter accepts, against a made-up filter."""

import itertools

import pytest

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.schedulers.slurm.negotiation import search
from snakemake_gpu_executor.schedulers.slurm.spelling import CHOICES, SlurmForm

SPEC = AllocationSpec(SubmitOptions(), nodes=1, size=Size(1, 2, 5000), walltime=1800)


@pytest.mark.parametrize("memory", ["mem", "mem-per-cpu"])
def test_an_outage_that_ends_during_the_search_leaves_no_mark_on_the_form(memory):
    def after_outage(failing_tries):
        """Return a filter that refuses that many dry runs, and then accepts only one memory option."""
        tries = itertools.count()
        return lambda spec, form: next(tries) >= failing_tries and form.memory == memory

    found = {search(SPEC, CHOICES, SlurmForm(), after_outage(failing_tries)) for failing_tries in range(80)}
    assert found == {SlurmForm(memory=memory), None}
