import itertools

import pytest

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.schedulers.slurm.negotiation import search
from snakemake_gpu_executor.schedulers.slurm.spelling import CHOICES, Form

SPEC = AllocationSpec(SubmitOptions(), nodes=1, size=Size(1, 2, 5000), walltime=1800)


@pytest.mark.parametrize("memory", ["mem", "mem-per-cpu"])
def test_an_outage_that_ends_during_the_search_leaves_no_mark_on_the_form(memory):
    def after_outage(failing_tries):
        tries = itertools.count()
        return lambda spec, form: next(tries) >= failing_tries and form.memory == memory

    found = {search(SPEC, CHOICES, Form(), after_outage(failing_tries)) for failing_tries in range(80)}
    assert found == {Form(memory=memory), None}
