"""Has the first of the jobs that share a GPU compile a program alone, while the others wait for its cache entry.

Compilers time several kernels and keep the fastest. Beside others that do the same, that takes far longer and picks
other kernels, whose results differ in their last bits.

A copy of this module runs in the job's own Python, which may be 3.7, so it imports only the standard library.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Every Python of a sharer imports this module, and `typing` would take it 10 ms.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

# This variable names the folder that the job's commands get on their PYTHONPATH.
VARIABLE = "SNAKEMAKE_GPU_COMPILE_LOCK"

# Each module has the function that looks a program up in the cache and else compiles it, and how to get the
# program's text from that function's arguments. A release that lacks either compiles as it always has.
_COMPILERS: dict[str, tuple[str, Callable[..., str]]] = {
    "jax._src.compiler": (
        "compile_or_get_cached",
        lambda backend, computation, *_, **__: computation.operation.get_asm(large_elements_limit=16),
    ),
    "torch._inductor.compile_fx": ("compile_fx", lambda graph, *_, **__: graph.code),
}


def install(folder: str) -> None:
    sys.meta_path.insert(0, _Finder(folder))


class _Finder:
    """Leaves the finding to the others, and wraps a compiler's function once its module has been imported."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _COMPILERS:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        spec = PathFinder.find_spec(name, path, target)
        if not spec or type(spec.loader) is not SourceFileLoader:
            return None
        function, text_of = _COMPILERS[name]
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            if hasattr(module, function):
                setattr(module, function, _one_at_a_time(getattr(module, function), text_of, self._folder))

        vars(spec.loader).update(exec_module=execute_and_wrap)
        return spec


def _one_at_a_time(compiler: Callable[..., Any], text_of: Callable[..., str], folder: str) -> Callable[..., Any]:
    import fcntl
    import functools
    import hashlib
    import threading

    this_thread = threading.local()

    @functools.wraps(compiler)
    def compile_in_turn(*arguments: Any, **options: Any) -> Any:
        if getattr(this_thread, "has_lock", False):  # PyTorch's compiler calls itself.
            return compiler(*arguments, **options)
        try:
            name = hashlib.sha256(text_of(*arguments, **options).encode()).hexdigest()
            lock = open(os.path.join(folder, name), "ab", buffering=0)  # noqa: SIM115
            fcntl.flock(lock, fcntl.LOCK_EX)
        except Exception:  # No job may fail for the lock's sake.
            return compiler(*arguments, **options)

        with lock:
            this_thread.has_lock = True
            try:
                if os.fstat(lock.fileno()).st_size:  # The cache has it, and all can read that at once.
                    fcntl.flock(lock, fcntl.LOCK_UN)
                compiled = compiler(*arguments, **options)
                lock.truncate(1)
                return compiled
            finally:
                this_thread.has_lock = False
                fcntl.flock(lock, fcntl.LOCK_UN)  # The compiler's forks hold the file open too.

    return compile_in_turn
