"""A job that was forked from a warm worker loses nothing when its interpreter exits."""

import bz2
import gzip
import lzma
import tarfile
import zipfile

import pytest

HELPER = """
    import atexit, bz2, csv, ctypes, gc, gzip, io, logging.handlers, lzma, multiprocessing, os
    import signal, sys, tarfile, tempfile, threading, time, weakref, zipfile

    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    kept = []

    def write(path, delay=0):
        time.sleep(delay)
        with open(path, "w") as file:
            file.write("kept")

    def write_unless_ended(path):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        write(path, 0.5)

    class Plain:
        pass

    class Last:
        def __init__(self, path):
            self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)

        def __del__(self, write=os.write):
            write(self.descriptor, b"kept")

    class Footer:
        def __init__(self, path):
            self.file = open(path, "w")

        def __del__(self):
            self.file.write("kept")

    def keep(thing):
        kept.append(thing)
        return thing

    def cycle(thing):
        gc.disable()  # so that it lasts until the exit
        ring = [thing]
        ring.append(ring)
        return thing

    def suspended(path):
        with open(path, "w") as file:
            yield file.write("kept")

    def member():
        info = tarfile.TarInfo("member")
        info.size = 4
        return info, io.BytesIO(b"kept")

    def log_later(path):
        logger = logging.getLogger("mine")
        logger.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler(path)))
        logger.warning("kept")
"""
# Each case is a job, since one leftover with a destructor changes how all files of its job are treated.
WRITERS = {
    "text": "global file; file = open(path, 'w'); file.write('kept')",
    "top_level": "top_level.write('kept')",
    "buffered": "keep(open(path, 'wb')).write(b'kept')",
    "in_preloaded_module": "os.mine = open(path, 'w'); os.mine.write('kept')",
    "in_cycle": "cycle(open(path, 'w')).write('kept')",
    "in_kept_cycle": "keep(cycle(open(path, 'w'))).write('kept')",
    "table": "keep(csv.writer(open(path, 'w'))).writerow(['kept'])",
    "gz": "keep(gzip.open(path, 'wt')).write('kept')",
    "gz_in_cycle": "cycle(gzip.open(path, 'wt')).write('kept')",
    "bz": "keep(bz2.open(path, 'wt')).write('kept')",
    "xz": "keep(lzma.open(path, 'wt')).write('kept')",
    "zipped": "keep(zipfile.ZipFile(path, 'w')).writestr('member', 'kept')",
    "gz_on_open_file": "keep(gzip.open(keep(open(path, 'wb')), 'wt')).write('kept')",
    "tarred": "keep(tarfile.open(path, 'w:gz')).addfile(*member())",
    "destructor": "keep(Last(path))",
    "destructor_with_file": "keep(Footer(path))",
    "frozen": "os.mine = open(path, 'w'); os.mine.write('kept'); gc.freeze()",
    "generator": "next(keep(suspended(path)))",
    "c_stdio": "libc.fputs(b'kept', ctypes.c_void_p(libc.fopen(path.encode(), b'w')))",
    "stdout": "os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), 1); atexit.register(print, 'kept', end='')",
    "logged": "log_later(path)",
    "at_exit": "atexit.register(write, path)",
    "finalizer": "weakref.finalize(keep(Plain()), write, path)",
    "thread": "threading.Thread(target=write, args=(path, 0.5)).start()",
    "child": "multiprocessing.Process(target=write_unless_ended, args=(path,)).start()",
}
REMOVERS = {
    "temporary_file": "keep(tempfile.NamedTemporaryFile(dir='litter'))",
    "temporary_folder": "keep(tempfile.TemporaryDirectory(dir='litter'))",
}


def read(path):
    """Return the text in a file, whose name says its format."""
    if path.name == "zipped":
        return zipfile.Path(path, "member").read_text()
    if path.name == "tarred":
        with tarfile.open(path) as archive:
            return archive.extractfile("member").read().decode()
    openers = {"gz": gzip.open, "bz": bz2.open, "xz": lzma.open}
    open_file = openers.get(path.name[:2], open)
    with open_file(path, "rt") as file:
        return file.read().strip()


def snakefile(blocks, preamble):
    """Return a workflow with a rule for each `run:` block."""
    text = f"{preamble}\nrule all:\n    input: {[f'out/{name}' for name in blocks]}\n"
    for name, block in blocks.items():
        text += f"rule {name}:\n    output: touch('out/{name}')\n    resources: gpus=1\n"
        text += f"    run:\n        path = 'written/{name}'\n        {block}\n"
    return text


def test_what_a_job_leaves_open_is_written(local):
    for folder in ("written", "litter"):
        (local.path / folder).mkdir()
    local.environment.pop("PYTHONUNBUFFERED", None)
    preamble = "from helper import *\nif 'top_level' in sys.argv:\n    top_level = open('written/top_level', 'w')"
    local.write(HELPER, "helper.py").write(snakefile(WRITERS | REMOVERS, preamble)).run()
    lost = []
    for name in WRITERS:
        try:
            assert read(local.path / "written" / name) == "kept"
        except Exception:
            lost.append(name)
    assert not lost
    assert not list((local.path / "litter").iterdir())


def test_a_job_with_a_compiled_module_saves_what_it_would_under_plain_snakemake(local):
    """What is saved is up to the order in which Python destroys things, and differs between releases of Snakemake."""
    blocks = {name: WRITERS[name] for name in ("bz", "text")}
    local.write(HELPER, "helper.py").write(snakefile(blocks, "from helper import *\nimport _lsprof"))
    written = local.path / "written"
    written.mkdir()
    local.snakemake("--cores", "2").finish()
    plain = {name: (written / name).read_bytes() for name in blocks}
    local.run("--forceall")
    assert {name: (written / name).read_bytes() for name in blocks} == plain


def test_a_job_ends_with_the_interpreters_own_teardown(local):
    """Only at the very end of that does the interpreter call a function that was given to `Py_AtExit`."""
    blocks = {"plain": "ctypes.pythonapi.Py_AtExit(ctypes.CDLL(None).abort)"}
    output = local.write(snakefile(blocks, "import ctypes")).run(ok=False)
    assert "SIGABRT" in output


@pytest.mark.since_snakemake(9, 17)
def test_a_job_can_use_snakemakes_database(local):
    blocks = {
        "record": "assert persistence.MetadataRecord.model_validate({'rule': 'a'})['rule'] == 'a'",
        "database": (
            "db = sys.modules['snakemake.workflow'].DbPersistence(dag=workflow.dag, db_url='sqlite://'); "
            "db._write_record('key', persistence.MetadataRecord(input=['a'])); "
            "assert db._read_record('key').input == ['a']"
        ),
    }
    preamble = "import sys\nfrom snakemake import persistence"
    local.write(snakefile(blocks, preamble)).run("--persistence-backend", "db")
    assert local.outputs() == sorted(blocks)
