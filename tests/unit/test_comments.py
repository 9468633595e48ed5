"""How often allocations' comments are sent to the scheduler, on a virtual clock."""

import itertools
from types import SimpleNamespace

from snakemake_gpu_executor.controller import comments


def test_however_fast_jobs_change_an_allocation_gets_a_comment_a_minute_and_a_run_one_a_second(monkeypatch):
    monkeypatch.setattr(comments, "CallQueue", lambda *_: SimpleNamespace(add=lambda call: call()))
    sent = []

    def set_comment(job, text):
        sent.append((now, job))
        return True

    def spec_of(key):
        return SimpleNamespace(job_class=SimpleNamespace(rule="train"), wildcards={"began": str(now)})

    connections = {
        number: SimpleNamespace(ref=number, has_greeted=True, is_released=False, open_orders=["job"])
        for number in range(5)
    }
    scheduler = SimpleNamespace(set_comment=set_comment)
    run = SimpleNamespace(site=SimpleNamespace(scheduler=scheduler), fail=None)
    updater = comments.Comments(run, connections, SimpleNamespace(spec_of=spec_of))
    for quarter in range(4 * 180):
        now = quarter / 4
        updater.update_if_due(now)

    assert min(later - earlier for (earlier, _), (later, _) in itertools.pairwise(sent)) == 1
    for number in connections:
        times = [at for at, job in sent if job == number]
        assert [later - earlier for earlier, later in itertools.pairwise(times)] == [60, 60]
