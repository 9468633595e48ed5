"""The kernel's NFS client and server. The login node and the compute nodes have mounts with separate caches."""

import itertools
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import ONE_NODE, assert_no_gpu_held_twice, is_running

pytestmark = pytest.mark.guest

# By default, NFS trusts what it knows of a folder for at least these seconds (acdirmin).
FOLDER_CACHE_SECONDS = 30


@pytest.fixture
def on_nfs(slurm, tmp_path, cleanup):
    """Call it, with the mounts' options, for a project on NFS."""

    def make(options="vers=4.2"):
        stored = Path(tempfile.mkdtemp(dir="/export"))
        # Version 4 names folders from the root of what is exported.
        source = stored if "vers=3" in options else f"/{stored.name}"
        work = tmp_path / "work"
        work.mkdir()
        mount = ["mount", "-t", "nfs", "-o", f"nosharecache,nolock,{options}", f"127.0.0.1:{source}", work]
        subprocess.run(mount, check=True)
        # A slurmd that confines jobs has a mount namespace of its own, and so keeps this first mount.
        project = slurm(confine=True)
        subprocess.run(["umount", work], check=True)
        subprocess.run(mount, check=True)
        assert work.stat().st_dev != Path(f"/proc/{project.site.sandbox.daemons['n1'].pid}/root{work}").stat().st_dev

        # The probes' files and gates stay off NFS, where the test's own looks would refresh the caches.
        (work / "seen").rmdir()
        (tmp_path / "seen").mkdir()
        (work / "seen").symlink_to(tmp_path / "seen")
        return project

    return make


def from_the_other_mount(project, *words):
    slurmd = project.site.sandbox.daemons["n1"].pid
    enter = ["nsenter", f"--target={slurmd}", "--mount", "env", f"--chdir={project.path}"]
    return project.spawn([*enter, *words])


def test_a_burst(on_nfs):
    project = on_nfs().rules(work=(12, "gpus=1, runtime=5", "probe; echo {wildcards.i} > {output}"))
    output = project.run(*ONE_NODE)
    assert project.contents() == {f"work-{i}": str(i) for i in range(12)}
    assert len(project.seen()) == 12
    assert_no_gpu_held_twice(project.seen())
    assert "A message to a node and back took" not in output


@pytest.mark.parametrize("options", ["vers=4.2", "vers=3", "vers=4.2,actimeo=3600"])
def test_no_link_of_a_chain_with_new_folders_waits_for_a_cache(on_nfs, options):
    """The links alternate between the hosts. Each looks for the next one's folder, so its host remembers a miss."""
    text = ""
    outputs = ["first/0", "out/a/1/text", "out/b/2/text", "third/3/text", "4", "out/c/5/text"]
    project = on_nfs(options).write("0\n", outputs[0])
    (project.path / "out").mkdir()
    for link in reversed(range(1, len(outputs))):
        is_local = link % 2 == 0
        text += f"""
            rule link{link}:
                input: "{outputs[link - 1]}"
                output: "{outputs[link]}"
                localrule: {is_local}
                resources: gpus={int(not is_local)}
                shell: "probe {link}; (cat {{input}}; echo {link}) > {{output}}; stat {" ".join(outputs)} || true"
            """
    project.write(text).run("--gpu-idle-timeout", "300")
    assert (project.path / outputs[-1]).read_text().split() == list("012345")
    gaps = [later.start - earlier.end for earlier, later in itertools.pairwise(project.seen())]
    print("Seconds between the links:", gaps)
    assert len(gaps) == 4
    assert max(gaps) < FOLDER_CACHE_SECONDS


def test_exec_cancel_and_resume_from_the_other_mount(on_nfs):
    project = on_nfs().rules(work=(3, "gpus=1", "probe until=seen/go"), then=(3, "gpus=1", "probe", "work"))
    run = project.start("--keep-going", *ONE_NODE)
    first, second, spared = project.wait_for_probes(3)

    show_id = ("printenv", "SNAKEMAKE_GPU_JOB_ID")
    shown = from_the_other_mount(project, "snakemake-gpu", "exec", "work", spared.name[-1], "--", *show_id)
    assert shown.finish().split() == [spared.env["SNAKEMAKE_GPU_JOB_ID"]]
    from_the_other_mount(project, "snakemake-gpu", "cancel", "work", first.name[-1]).finish()
    assert not is_running(first.pid)

    run.kill()
    project.move_to_another_host()
    resumed = from_the_other_mount(project, "snakemake-gpu", "resume")
    resumed.wait_for_text("Resuming run")
    project.tool("cancel", "work", second.name[-1])
    assert not is_running(second.pid)
    project.open_gate("seen/go")
    resumed.finish(ok=False)
    # The outputs are listed where the run has ended, since the test's own mount may have an old listing.
    listing = from_the_other_mount(project, "ls", "out").finish()
    assert sorted(listing.split()) == [spared.name.replace("work", "then"), spared.name]
    assert len(project.seen(spared.name)) == 1
    assert not project.site.live()
