"""The text of what a rule runs, as far as it can be known without running it.

A rule may hold any object and any amount of text. So every pattern here takes linear time, and a part that cannot be
read is left out: Snakemake reports a fault in a rule when it matters.
"""

import contextlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from snakemake.shell import shell

from snakemake_gpu_executor.compat import declarations

LARGEST_SCRIPT = 1 << 20
LONGEST_PATH = 4096
SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".r", ".jl", ".pl")


def script(rule: Any) -> bytes | None:
    """The content of the rule's `script:` or `notebook:`, if that is a readable file here."""
    if name := rule.script or rule.notebook:
        with contextlib.suppress(Exception):
            locate = rule.basedir.join(str(name)).get_path_or_uri
            source = locate(secret_free=True) if "secret_free" in inspect.signature(locate).parameters else locate()
            return Path(source).read_bytes()
    return None


def own(rule: Any) -> str:
    """The rule's command or script, with the params, resources, config values and globals that it uses."""
    resources = [given for name, given in declarations.as_written(rule).items() if name != "tmpdir"]
    texts = [_command(rule), *map(_source, [*rule.params, *resources])]
    texts += [getattr(shell, name, None) or "" for name in ("_process_prefix", "_process_suffix")]
    with contextlib.suppress(Exception):
        texts += _definitions(rule, "\n".join(texts))
    return _without_comments("\n".join([*texts, (script(rule) or b"").decode(errors="replace")]))


def with_called(rule: Any) -> str:
    """The rule's own text, and that of each script whose path its command, params or input give in full."""
    return "\n".join([own(rule), *_called(rule)])


def _called(rule: Any) -> Iterator[str]:
    given = (str(item) for item in (*rule.params, *rule.input) if isinstance(item, str | Path))
    words = re.findall(r"[\w./-]+", " ".join([_command(rule), *given]))
    for word in dict.fromkeys(word for word in words if len(word) <= LONGEST_PATH):
        # The second path is for `{workflow.basedir}/scripts/…`.
        for path in {Path(word), Path(rule.workflow.basedir, word.lstrip("/"))}:
            with contextlib.suppress(OSError, UnicodeError):
                is_code = path.suffix.lower() in SCRIPT_SUFFIXES or os.access(path, os.X_OK)
                if is_code and path.is_file() and path.stat().st_size <= LARGEST_SCRIPT:
                    yield _without_comments(path.read_text())


def _command(rule: Any) -> str:
    """Before 9.11, Snakemake does not keep the text of a `run:`."""
    return _source(rule.shellcmd or getattr(rule, "run_func_src", rule.run_func))


def _source(value: Any) -> str:
    """A Snakefile's functions have no source that Python can find, so their constants and names stand for it."""
    with contextlib.suppress(Exception):
        if isinstance(value, str | Path | list | tuple | dict):
            return str(value)
        if inspect.iscode(code := getattr(value, "__code__", value)):
            return " ".join([*code.co_names, *map(_source, code.co_consts)])
    return ""


def _definitions(rule: Any, text: str) -> list[str]:
    """What stands behind the names in the text: config values, and the Snakefiles' variables and functions."""
    scope = rule.run_func.__globals__ if rule.run_func else {}
    config = scope.get("config")
    assignments = _assignments(rule)
    definitions: list[str] = []
    seen: set[str] = set()
    while names := set(re.findall(r"\w+", text)) - seen:
        seen |= names
        found = []
        for name in names:
            value = scope.get(name)
            if name == "config" and not isinstance(config, Mapping):  # A module's config can be of any type.
                found.append(_source(config))
            elif isinstance(value, str | Path) or (inspect.isfunction(value) and value.__globals__ is scope):
                found.append(_source(value))
            if isinstance(config, Mapping) and name in config:
                found.append(_source(config[name]))
            found += assignments.get(name, [])
        definitions += found
        text = "\n".join(found)
    return definitions


def _assignments(rule: Any) -> dict[str, list[str]]:
    """The source of each global variable. One that is read from the environment has another value in the job."""
    sources: dict[str, list[str]] = {}
    for snakefile in {str(rule.snakefile), str(rule.workflow.main_snakefile)}:
        with contextlib.suppress(OSError, UnicodeError):
            for name, source in re.findall(r"^(\w+)[ \t]*=(.*)$", Path(snakefile).read_text(), re.MULTILINE):
                sources.setdefault(name, []).append(source)
    return sources


def _without_comments(text: str) -> str:
    return re.sub(r"^[ \t]*#.*$", "", text, flags=re.MULTILINE)
