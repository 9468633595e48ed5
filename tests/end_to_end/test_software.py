"""Real conda and Apptainer jobs under warm workers. `make test-software` provides both programs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import resident_rules

pytestmark = pytest.mark.software


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed: see `make test-software`")


@pytest.fixture
def image(tmp_path):
    """The smallest image that has a shell: this machine's own, with the libraries that it needs."""
    root = tmp_path / "image"
    programs = {name: shutil.which(name) for name in ("sh", "bash")}
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs.values()], text=True))
    for source, target in [
        *((path, f"/bin/{name}") for name, path in programs.items()),
        *zip(libraries, libraries, strict=True),
    ]:
        (root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / target[1:])
    for folder in ("etc", "tmp", "proc", "sys", "dev", "root", "var/tmp"):
        (root / folder).mkdir(parents=True)
    return root


@needs("conda")
def test_conda(slurm):
    project = slurm().write("channels: [conda-forge]\ndependencies: [jq]", "env.yaml")
    project.write(
        """
        rule plain:
            input: "inside"
            output: "plain"
            resources: gpus=1
            shell: "probe plain && touch {output}"
        rule inside:
            output: "inside"
            conda: "env.yaml"
            resources: gpus=1
            shell: "probe inside && command -v jq > {output}"
        """
    )
    project.environment["CONDA_CHANNELS"] = "conda-forge"
    project.run("--sdm", "conda")
    inside, plain = project.seen()
    assert Path((project.path / "inside").read_text().strip()).is_relative_to(project.path / ".snakemake/conda")
    assert inside.env["SNAKEMAKE_GPU_STEP"] == plain.env["SNAKEMAKE_GPU_STEP"]
    assert plain.env.get("CONDA_PREFIX") == os.environ.get("CONDA_PREFIX")


@needs("conda")
@pytest.mark.parametrize("shell", [None, "snakemake-gpu resident -- python predict.py {wildcards.i} {output}"])
def test_a_resident_process_in_a_conda_environment_that_lacks_the_plugin(slurm, shell):
    version = "3.7" if shell else "3.12"  # Snakemake's own part of a script needs a newer Python than we do.
    project = slurm().write(f"channels: [conda-forge]\ndependencies: [python={version}]", "env.yaml")
    resident_rules.write(project, "seen['version'] = sys.version", more='conda: "env.yaml"', shell=shell)
    project.environment["CONDA_CHANNELS"] = "conda-forge"
    project.run("--sdm", "conda", *resident_rules.ONE_GPU)
    assert resident_rules.served_before(project) == [0, 1, 2]
    assert all(one.version.startswith(version) for one in resident_rules.results(project))


@needs("apptainer")
def test_apptainer_sees_the_jobs_devices_under_cleanenv(slurm, image):
    project = slurm().write(
        f"""
        rule all:
            input: "contained-0", "contained-1", "tasks"
        rule contained:
            output: "contained-{{i}}"
            container: "{image}"
            resources: gpus=1
            shell:
                "test ! -e /usr/bin/env; echo $CUDA_VISIBLE_DEVICES > {{output}};"
                "until [ -s contained-0 -a -s contained-1 ]; do :; done"
        rule tasks:
            output: "tasks"
            resources: tasks=2, gpus_per_task=1
            shell:
                "snakemake-gpu launch apptainer exec --userns --cleanenv {image} "
                "sh -c 'echo $RANK $CUDA_VISIBLE_DEVICES' > tasks"
        """
    )
    project.run("--sdm", "apptainer", "--apptainer-args=--userns --cleanenv")
    assert len({(project.path / f"contained-{i}").read_text().strip() for i in range(2)} - {""}) == 2
    ranks, gpus = zip(*map(str.split, (project.path / "tasks").read_text().splitlines()), strict=True)
    assert (sorted(ranks), len(set(gpus))) == (["0", "1"], 2)


@needs("apptainer")
def test_a_container_gets_the_driver_and_the_jobs_tmpdir(slurm, image):
    """Apptainer names the driver's socket when it looks for the driver, even if there is none."""
    project = slurm().write(
        f"""
        rule all:
            input: "gpu", "cpu", "bound"
        rule contained:
            output: "{{kind,gpu|cpu}}"
            container: "{image}"
            resources: gpus=lambda wildcards: int(wildcards.kind == "gpu")
            shell: "echo $TMPDIR > $TMPDIR/file; echo $(< $TMPDIR/file) > {{output}}"
        rule bound:
            output: "bound"
            shell:
                "apptainer exec --userns -C -B $TMPDIR {image} sh -c 'echo seen > $0/file' $TMPDIR;"
                "apptainer exec --userns -B $TMPDIR {image} sh -c 'echo again >> $TMPDIR/file';"
                "cp $TMPDIR/file bound"
        """
    )
    project.environment["APPTAINER_VERBOSE"] = "true"
    project.run("--sdm", "apptainer", "--apptainer-args=--userns", "--gpu-keep-successful-logs")
    logs = [path.read_text() for path in project.journal().folder.logs.glob("contained-*")]
    assert {"kind=gpu" in log: "nvidia-persistenced" in log for log in logs} == {True: True, False: False}
    assert (project.path / "bound").read_text() == "seen\nagain\n"


@needs("apptainer")
def test_an_images_own_python_path_and_cache_win_over_ours(local, image):
    names = ("PYTHONPATH", "JAX_COMPILATION_CACHE_DIR")
    # Apptainer writes a Docker image's ENV in this form.
    script = "".join(f'export {name}="${{{name}:-"/of/image"}}"\n' for name in names)
    (image / ".singularity.d/env").mkdir(parents=True)
    (image / ".singularity.d/env/10-docker2singularity.sh").write_text(script)
    show = f"apptainer exec --userns {image} sh -c 'echo ${' $'.join(names)}' > {{output}}"
    project = local.rules(work=(1, 'gpus="1/2"', show))
    project.run()
    assert project.contents() == {"work-0": "/of/image /of/image"}


@needs("apptainer")
def test_a_container_has_the_plugins_variables_under_cleanenv(slurm, image):
    names = ("SNAKEMAKE_GPU_JOB_ID", "SNAKEMAKE_GPU_ALLOCATION_ID", "SNAKEMAKE_GPU_FRACTION", "MASTER_PORT")
    names += ("PYTORCH_ALLOC_CONF", "CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
    show = f"apptainer exec --userns --cleanenv {image} sh -c 'echo ${' $'.join(names)}' > {{output}}"
    project = slurm().rules(work=(2, 'gpus="1/2"', f"probe meet=2 && {show}"))
    project.run()
    assert project.contents() == {job.name: " ".join(job.env[name] for name in names) for job in project.seen()}
