"""A job may start on a node just as a signalled worker removes the allocation's cache there."""

import tempfile

from snakemake_gpu_executor.agent import cache, scratch
from snakemake_gpu_executor.protocol.paths import AllocationFolder


def test_no_job_can_find_the_cache_half_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    allocation = AllocationFolder(tmp_path / "allocation-1")
    cache.hold(allocation)
    (folder,) = tmp_path.iterdir()
    (folder / "database").touch()
    was_in_place = []
    remove_whole = scratch.remove_whole

    def look_and_remove(path):
        was_in_place.append(folder.exists())
        remove_whole(path)

    monkeypatch.setattr(scratch, "remove_whole", look_and_remove)
    cache.remove_here(allocation)
    assert was_in_place and not any(was_in_place)
    assert list(tmp_path.iterdir()) == []
