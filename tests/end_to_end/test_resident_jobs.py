"""What one job leaves in a resident process, and what the next one finds there."""

import gzip

import pytest

from tests.harness import is_running
from tests.resident_rules import ONE_GPU, results, served_before, starts, write

COMMAND = "snakemake-gpu resident -- python predict.py {wildcards.i} {output}"


def test_what_a_script_sets_is_undone_and_what_an_import_sets_stays(local):
    module = """
        import signal
        os.environ["BY_MODULE"] = "kept"
        sys.path.insert(0, "/by/module")
        signal.signal(signal.SIGUSR1, print)
        os.umask(0o007)
    """
    script = """
        import multiprocessing, signal
        import matplotlib.pyplot
        seen["found"] = [
            "leftover" in globals(),
            os.environ.get("BY_SCRIPT"),
            os.environ.get("BY_MODULE"),
            sys.path.count("/by/script"),
            sys.path.count("/by/module"),
            signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
            signal.getsignal(signal.SIGUSR1) is print,
            signal.alarm(1000),
            os.umask(0o077),
            os.path.exists("Snakefile"),
            sys.excepthook is sys.__excepthook__,
            matplotlib.pyplot.get_fignums(),
        ]
        leftover = os.environ["BY_SCRIPT"] = "left"
        sys.path.append("/by/script")
        sys.excepthook = print
        signal.signal(signal.SIGTERM, print)
        multiprocessing.set_start_method("spawn")
        matplotlib.pyplot.plot([1])
        output = os.path.abspath(output)
        os.chdir("/")
    """
    project = write(local, script, module=module)
    project.run(*ONE_GPU)
    assert served_before(project) == [0, 1, 2]
    as_in_a_new_process = [False, None, "kept", 0, 1, True, True, 0, 0o007, True, True, []]
    assert [one.found for one in results(project)] == [as_in_a_new_process] * 3


def test_each_job_logs_to_its_own_files(local):
    """The library is imported after the script has redirected its errors, and keeps that stream."""
    local.write("import logging\nlog = logging.getLogger('lib')\nlog.addHandler(logging.StreamHandler())", "library.py")
    script = """
        import logging
        sys.stderr = open(snakemake.log[0], "w")
        import library
        logging.basicConfig(filename=f"basic-{index}", level=logging.INFO, format="%(message)s")
        library.log.info("library %s", index)
        print("script", index, file=sys.stderr)
    """
    project = write(local, script)
    project.run(*ONE_GPU)
    assert served_before(project) == [0, 1, 2]
    for index in range(3):
        assert (project.path / f"logs/a-{index}").read_text() == f"library {index}\nscript {index}\n"
        assert (project.path / f"basic-{index}").read_text() == f"library {index}\n"


def test_a_jobs_work_is_written_and_its_children_are_ended_before_it_is_done(local):
    script = """
        import atexit, gzip, multiprocessing, pathlib, subprocess, threading, time

        def write_late(kind):
            time.sleep(0.2)
            pathlib.Path(f"{kind}-{index}").write_text(index)

        multiprocessing.Process(target=write_late, args=["process"]).start()
        plain = open(f"plain-{index}", "w")
        plain.write(index)
        packed = gzip.open(f"packed-{index}", "wt")
        packed.write(index)
        atexit.register(write_late, "handler")
        model.pool.submit(write_late, "pool")
        threading.Thread(target=pathlib.Path(f"thread-{index}").write_text, args=[index]).start()
        seen["child"] = subprocess.Popen(["sleep", "1000"]).pid
        seen["others"] = [path.read_text() for path in pathlib.Path().glob("child-*") if model.is_alive(path)]
        pathlib.Path(f"child-{index}").write_text(str(seen["child"]))
    """
    module = """
        import concurrent.futures
        pool = concurrent.futures.ThreadPoolExecutor()

        def is_alive(path):
            status = pathlib.Path(f"/proc/{path.read_text()}/status")
            return status.exists() and "zombie" not in status.read_text()
    """
    copy = "; for kind in plain packed handler pool thread process; do cp $kind-{wildcards.i} copies; done"
    project = write(local, script, module=module, shell=COMMAND + copy)
    (project.path / "copies").mkdir()
    project.run(*ONE_GPU)
    assert served_before(project) == [0, 1, 2]
    for path in (project.path / "copies").iterdir():
        content = gzip.decompress(path.read_bytes()) if path.name.startswith("packed") else path.read_bytes()
        assert content.decode() == path.name[-1], path.name
    assert not [one for one in results(project) if one.others or is_running(one.child)]


def test_pools_of_processes_work_in_one_job_after_the_other(local):
    script = """
        import multiprocessing
        manager = multiprocessing.Manager()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seen["result"] = pool.apply(abs, [-int(index)])
    """
    guarded = "if __name__ == '__main__':\n    exec(open('work.py').read())\nelse:\n    output = os.devnull"
    project = write(local.write(script, "work.py"), guarded, shell=COMMAND, jobs=2)
    project.run(*ONE_GPU)
    assert [(one.result, one.pid) for one in results(project)] == [(i, results(project)[0].pid) for i in range(2)]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("model.kept = open(snakemake.log[0], 'w')\nmodel.kept.write('whole')", "logs/a-0 open for writing"),
        ("import multiprocessing\nmodel.pool = multiprocessing.Pool(1)", "leaves a pool of processes open"),
        (
            "import threading\nthreading.Thread(target=threading.main_thread().join).start()",
            "leaves a thread or a pool of processes running",
        ),
        (
            "import threading\nthreading.Thread(target=lambda: model.time.sleep(999), daemon=True).start()",
            "its script leaves a thread running",
        ),
        ("import greedy", "module greedy reads `snakemake` when it is imported"),
        ("saved = os.dup(2)", "open for writing"),
        ("import io\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)", "closes its standard output"),
        ("import logging\nlogging.basicConfig()\nimport noisy", "adds a root logging handler after its script"),
    ],
)
def test_a_process_that_cannot_be_made_ready_exits_as_any_python(local, script, words):
    local.write("import __main__\nindex = __main__.snakemake.wildcards.i", "greedy.py")
    local.write("import logging\nlogging.root.addHandler(logging.NullHandler())", "noisy.py")
    project = write(local, script, jobs=2)
    assert words in project.run(*ONE_GPU)
    assert starts(project) == [[("cold", "succeeded")]] * 2
    if "whole" in script:
        assert (project.path / "logs/a-0").read_text() == "whole"


@pytest.mark.parametrize(
    ("module", "prefix", "words"),
    [
        ("value = os.environ['SAMPLE']", "SAMPLE={wildcards.i} ", "$SAMPLE differs between its jobs"),
        ("_, value, _ = sys.argv", "", "module model reads the arguments when it is imported"),
        ("value = sys.argv[1]", "", "module model reads the arguments when it is imported"),
        (
            "import ctypes\nvalue = ctypes.c_int(ctypes.CDLL(None).atoi(os.environb[b'CUDA_X'])).value",
            "CUDA_X={wildcards.i} ",
            "$CUDA_X differs between its jobs",
        ),
    ],
)
def test_no_job_gets_what_a_module_has_read_of_another(local, module, prefix, words):
    project = write(local, "seen['value'] = str(model.value)", module=module, shell=prefix + COMMAND, jobs=2)
    assert words in project.run(*ONE_GPU)
    assert [one.value for one in results(project)] == ["0", "1"]


def test_a_module_that_reads_a_relative_path_gets_each_jobs_file(local):
    local.write("0", "0/setting").write("1", "1/setting")
    command = "cd {wildcards.i}; snakemake-gpu resident -- python ../predict.py {wildcards.i} ../{output}"
    project = write(
        local, "seen['value'] = model.value", module="value = open('setting').read()", shell=command, jobs=2
    )
    assert "run in different directories" in project.run(*ONE_GPU)
    assert [one.value for one in results(project)] == ["0", "1"]


def test_a_copy_of_a_pipe_keeps_no_reader_waiting(local):
    project = write(local, "saved = os.dup(1)\nprint(index)", shell=COMMAND + " | cat > {log}", jobs=1)
    assert "open for writing" in project.run()
    assert (project.path / "logs/a-0").read_text() == "0\n"


@pytest.mark.parametrize("setting", ["sys.path.insert(0, f'version-{index}')", "os.environ['VERSION'] = index"])
def test_a_script_that_chooses_its_imports_for_each_job_gets_the_right_ones(local, setting):
    local.write("value = '0'", "version-0/chosen.py").write("value = '1'", "version-1/chosen.py")
    local.write("import os\nvalue = os.getenv('VERSION')", "chosen.py")
    project = write(local, f"{setting}\nimport chosen\nseen['value'] = chosen.value", jobs=2)
    project.run(*ONE_GPU)
    assert [one.value for one in results(project)] == ["0", "1"]


@pytest.mark.parametrize("changed", ["model.py", "predict.py"])
def test_a_change_of_the_code_replaces_the_process(local, changed):
    script = f"""
        if not os.path.exists("edited"):
            open("edited", "w").close()
            with open({changed!r}, "a") as file:
                file.write("# A user's edit.")
    """
    project = write(local, script, shell=COMMAND)
    assert "has changed" in project.run(*ONE_GPU)
    assert served_before(project) == [0, 0, 1]
    assert all(len(job_starts) == 1 for job_starts in starts(project))


def test_a_second_resident_command_runs_in_a_process_of_its_own(local):
    second = " && snakemake-gpu resident -- python -c 'import os; print(os.getpid())' > {log}"
    project = write(local, shell=COMMAND + second, jobs=2)
    assert "has several resident commands" in project.run(*ONE_GPU)
    assert served_before(project) == [0, 1]
    assert len({results(project)[0].pid, *(int(log.read_text()) for log in project.path.glob("logs/*"))}) == 3


@pytest.mark.parametrize(("name", "code"), [("TERM", "9"), ("KILL", "137")])
def test_a_signal_to_the_command_reaches_the_program(local, name, code):
    script = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
        model.note(output)
        model.time.sleep(999)
    """
    command = (
        f"{COMMAND} & until [ -s {{output}} ]; do sleep 0.05; done; kill -{name} $!; wait $! || echo $? > {{log}}; "
        "while [ -e /proc/$(tr -dc '0-9,' < {output} | cut -d, -f1) ]; do sleep 0.05; done"
    )
    project = write(local, script, shell=command, jobs=1)
    project.run()
    assert (project.path / "logs/a-0").read_text().strip() == code
