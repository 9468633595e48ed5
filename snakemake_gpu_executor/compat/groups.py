"""Keeps each job in exactly one group while Snakemake regroups its DAG. `needs` checks each name.

Snakemake forms its groups anew after each checkpoint. It takes them from a cache and merges them in place, also those
that are ready or running, and leaves the old ones among the ready jobs. An executor then gets one job several times.
"""

from typing import Any


def keep_disjoint(dag: Any) -> None:
    """Repair the groups that Snakemake has formed so far, and have it form later ones soundly."""
    update_groups = dag.update_groups
    update_components = dag._update_group_components

    def from_new_objects() -> None:
        dag.group_job_factory.cache.clear()
        ungrouped = [job for job in dag._ready_jobs if not job.is_group()]
        dag._ready_jobs.clear()  # Snakemake goes on to look for the groups that are ready.
        dag._ready_jobs.update(ungrouped)
        update_groups()

    def around_running_groups() -> None:
        running = {member: job for job in dag._running if job.is_group() for member in job.jobs}
        for member in running:
            if group := dag._group.pop(member, None):
                group.jobs = group.jobs - {member}
        update_components()
        dag._group.update(running)

    dag.update_groups = from_new_objects
    dag._update_group_components = around_running_groups
    if dag._group and any(rule.is_checkpoint for rule in dag.workflow.rules):
        dag.update_groups()
        dag.update_ready()
