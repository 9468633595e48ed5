"""The text of what a rule runs, as far as it can be known without running it."""

import contextlib
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snakemake.shell import shell

from snakemake_gpu_executor.compat import declarations

LARGEST_SCRIPT = 1 << 20


def script(rule: Any) -> bytes | None:
    """The content of its `script:` or `notebook:`, if that is a file here."""
    if not (name := rule.script or rule.notebook):
        return None
    locate = rule.basedir.join(str(name)).get_path_or_uri
    source = locate(secret_free=True) if "secret_free" in inspect.signature(locate).parameters else locate()
    return Path(source).read_bytes() if os.path.isfile(source) else None


def own(rule: Any) -> str:
    """Its command or script, with the params, resources, config values and globals that it uses."""
    resources = [given for name, given in declarations.as_written(rule).items() if name != "tmpdir"]
    texts = [_command(rule), *map(_source, [*rule.params, *resources])]
    texts += [getattr(shell, name, None) or "" for name in ("_process_prefix", "_process_suffix")]
    texts += _definitions(rule, "\n".join(texts), set())
    return _without_comments("\n".join([*texts, (script(rule) or b"").decode(errors="replace")]))


def called(rule: Any) -> Iterator[tuple[str, str]]:
    """The name and text of each script whose path its command, params or input give in full."""
    given = (str(item) for item in (*rule.params, *rule.input) if isinstance(item, str | Path))
    words = re.findall(r"[\w./-]+", " ".join([_command(rule), *given]))
    for word in dict.fromkeys(words):
        # The second is for `{workflow.basedir}/scripts/…`.
        for path in {Path(word), Path(rule.workflow.basedir, word.lstrip("/"))}:
            with contextlib.suppress(OSError, UnicodeError):
                is_code = path.suffix.lower() in (".py", ".sh", ".bash", ".r", ".jl", ".pl") or os.access(path, os.X_OK)
                if is_code and path.is_file() and path.stat().st_size <= LARGEST_SCRIPT:
                    yield os.path.relpath(path), _without_comments(path.read_text())


def with_called(rule: Any) -> str:
    return "\n".join([own(rule), *(text for _, text in called(rule))])


def _command(rule: Any) -> str:
    """Before 9.11, Snakemake does not keep the text of a `run:`."""
    return rule.shellcmd or getattr(rule, "run_func_src", _source(rule.run_func)) or ""


def _source(value: Any) -> str:
    """A Snakefile's functions have no source that Python can find, so their constants and names stand for it."""
    code = getattr(value, "__code__", value)
    if inspect.iscode(code):
        return " ".join([*code.co_names, *map(_source, code.co_consts)])
    return str(value) if isinstance(value, str | Path | list | tuple | dict) else ""


def _definitions(rule: Any, text: str, seen: set[str]) -> list[str]:
    """What stands behind the names in the text: config values, and the Snakefiles' variables and functions."""
    names, scope = set(re.findall(r"\w+", text)) - seen, rule.run_func.__globals__ if rule.run_func else {}
    found = [_source(value) for name, value in scope.get("config", {}).items() if name in names]
    for name in names - {"config"}:
        value = scope.get(name)
        found += [_source(value)] * (isinstance(value, str | Path) or getattr(value, "__globals__", None) is scope)
    # A variable read from the environment has another value in the job.
    with contextlib.suppress(OSError, UnicodeError):
        for snakefile in {str(rule.snakefile), str(rule.workflow.main_snakefile)}:
            assignments = re.findall(r"^(\w+)\s*=(.*)$", Path(snakefile).read_text(), re.MULTILINE)
            found += [value for name, value in assignments if name in names]
    return [*found, *_definitions(rule, "\n".join(found), seen | names)] if names else []


def _without_comments(text: str) -> str:
    return re.sub(r"^\s*#.*$", "", text, flags=re.MULTILINE)
