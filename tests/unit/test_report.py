import json
import re

import pytest

from snakemake_gpu_executor import mailbox
from snakemake_gpu_executor.folders import RunFolder
from snakemake_gpu_executor.history import History
from snakemake_gpu_executor.report import page, rules

HOSTILE = "</script><img src=x onerror=alert(1)>"
H100 = {"gpu_total_mb": 81559, "mem_mb": 900}


def history_of(folder, jobs, rule="train", gpus=1, usage=None):
    """Jobs of ten seconds, one after the other on each of four GPUs."""
    records = [
        {"event": "run", "time": 0, "format": 1, "backend": "slurm"},
        {"event": "requested", "time": 0, "allocation": 1, "name": "a", "description": "d", "gpus": 4, "cluster": None},
        {"event": "granted", "time": 5, "allocation": 1, "job_id": "9", "nodes": {"n1": 4}, "seconds_left": None},
    ]
    for number in range(jobs):
        at, key, held = 5 + 10 * (number // 4), {"job": str(number)}, {"devices": [["n1", str(number % 4)]]}
        asked = {"gpus": gpus, "tasks": 1, "cpus": 1, "mem_mb": 1000, "runtime": 300}
        ending = {"state": "succeeded", "outcome": "succeeded", "cause": "", "seconds": 10, "usage": usage or {}}
        records += [
            {
                "event": "job",
                "time": 0,
                **key,
                "jobid": str(number),
                "rule": rule,
                "wildcards": {"w": rule},
                "attempt": 1,
                **asked,
            },
            {"event": "placed", "time": at, **key, "allocation": 1, "nodes": ["n1"], "log": "log"},
            {"event": "running", "time": at, **key, **held, "step": ""},
            {"event": "done", "time": at + 10, **key, **held, **ending},
        ]
    mailbox.append(folder / "journal.jsonl", *records)
    return History(RunFolder(folder))


def test_the_page_is_self_contained_and_escapes_users_text(tmp_path):
    history = history_of(tmp_path, 6, rule=HOSTILE)
    html = page.render(history, "live", 25, rules.summarise(history, 25))
    assert "<img" not in html
    assert not re.search("https?:|<link|<script src", html)
    timeline = json.loads(re.search(r'id="data">(.*?)</script>', html)[1])
    assert timeline["rules"] == [HOSTILE]
    assert [lane["name"] for lane in timeline["lanes"]] == [f"n1 GPU {index}" for index in range(4)]
    assert [bar[:3] for bar in timeline["bars"]][3:5] == [[3, 5, 15], [0, 15, 25]]
    assert history.summary(25)[1] == "GPU-hours: 0.022 held, 0.017 used (75%)."


@pytest.mark.parametrize(
    ("gpus", "usage", "expected"),
    [
        (1, {"gpu_mem_mb": 3072, "gpu_percent": 9}, ['peak 3.0 GB of 80, 9 % busy: try gpus="1/8".']),
        (1, {"gpu_mem_mb": 20000, "gpu_percent": 9}, ['peak 19.5 GB of 80, 9 % busy: try gpus="1/2".']),
        (1, {"gpu_mem_mb": 3072, "gpu_percent": 95}, []),
        (0.25, {"gpu_mem_mb": 3072, "gpu_percent": 9}, []),
        (
            1,
            {"gpu_mem_mb": 0, "gpu_percent": 0},
            ["no work was seen on its GPU: check that the program finds it, or drop the GPU."],
        ),
    ],
)
def test_advice_follows_from_what_was_used(tmp_path, gpus, usage, expected):
    (summary,) = rules.summarise(history_of(tmp_path, 2, gpus=gpus, usage=H100 | usage), 15)
    assert summary["advice"] == expected


def test_a_job_too_short_to_be_sampled_is_not_called_idle(tmp_path):
    (summary,) = rules.summarise(history_of(tmp_path, 2, usage=H100 | {"gpu_mem_mb": 0, "gpu_percent": 0}), 15)
    assert rules.advice(summary | {"runtime_longest": 2}) == []
