"""Reads the code that a rule runs, as far as it can be known without running it.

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

# A called file of more bytes than this is not read, since it is hardly a script.
MAX_SCRIPT_SIZE = 1 << 20

# A word of more characters than this is not tried as a path, since Linux allows no longer one.
MAX_PATH_LENGTH = 4096

# A file with one of these suffixes counts as a script even if it is not executable.
SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".r", ".jl", ".pl")

# The resources that change how long a job takes. `_cores` is Snakemake's name for `threads`.
_SPEED_RESOURCES = (*declarations.GPU_RESOURCES, "gpus_per_task", "gpus_per_node", "tasks", "_cores")


# Text to search


def own(rule: Any) -> str:
    """Return the rule's command or script, with the params, resources, config values and globals that it uses.

    Lines that are only a comment are left out.
    """
    texts = [_command(rule)]
    texts += [_text_of(param) for param in rule.params]
    texts += [_text_of(given) for name, given in declarations.as_written(rule).items() if name != "tmpdir"]
    # `shell.prefix()` and `shell.suffix()` are part of every command.
    texts.append(getattr(shell, "_process_prefix", None) or "")
    texts.append(getattr(shell, "_process_suffix", None) or "")
    with contextlib.suppress(Exception):
        texts += _definitions(rule, "\n".join(texts))
    script = _script(rule) or b""
    texts.append(script.decode(errors="replace"))
    return _without_comments("\n".join(texts))


def with_called_scripts(rule: Any) -> str:
    """Return the rule's own text, and that of each script whose path its command, params or input give in full."""
    return "\n".join([own(rule), *_called_scripts(rule)])


def _script(rule: Any) -> bytes | None:
    """Return the content of the rule's `script:` or `notebook:`, if that is a readable file here."""
    name = rule.script or rule.notebook
    if not name:
        return None
    try:
        get_path = rule.basedir.join(str(name)).get_path_or_uri
        # Only some releases have this parameter.
        has_secret_free = "secret_free" in inspect.signature(get_path).parameters
        path = get_path(secret_free=True) if has_secret_free else get_path()
        return Path(path).read_bytes()
    except Exception:
        return None


def _called_scripts(rule: Any) -> Iterator[str]:
    texts = [_command(rule)]
    texts += [str(item) for item in (*rule.params, *rule.input) if isinstance(item, str | Path)]
    words = re.findall(r"[\w./-]+", " ".join(texts))
    for word in dict.fromkeys(words):
        if len(word) > MAX_PATH_LENGTH:
            continue
        # The second path is for `{workflow.basedir}/scripts/…`.
        for path in {Path(word), Path(rule.workflow.basedir, word.lstrip("/"))}:
            with contextlib.suppress(OSError, UnicodeError):
                is_code = path.suffix.lower() in SCRIPT_SUFFIXES or os.access(path, os.X_OK)
                if is_code and path.is_file() and path.stat().st_size <= MAX_SCRIPT_SIZE:
                    yield _without_comments(path.read_text())


def _command(rule: Any) -> str:
    return _text_of(rule.shellcmd or _run_block(rule))


def _run_block(rule: Any) -> object:
    """Return the text of the rule's `run:`, or its function before 9.11, where Snakemake does not keep the text."""
    return getattr(rule, "run_func_src", rule.run_func)


def _text_of(value: Any) -> str:
    """Return the text of a plain value or a function, and "" for any other object.

    A Snakefile's functions have no source that Python can find, so their names and constants stand for it.
    """
    with contextlib.suppress(Exception):
        if isinstance(value, str | Path | list | tuple | dict):
            return str(value)
        code = getattr(value, "__code__", value)
        if inspect.iscode(code):
            constants = [_text_of(constant) for constant in code.co_consts]
            return " ".join([*code.co_names, *constants])
    return ""


def _definitions(rule: Any, text: str) -> list[str]:
    """Return what stands behind the names in a text, then behind the names in that, and so on."""
    scope = rule.run_func.__globals__ if rule.run_func else {}
    assignments = _assignments(rule)
    definitions: list[str] = []
    seen: set[str] = set()
    while names := set(re.findall(r"\w+", text)) - seen:
        seen |= names
        found = []
        for name in names:
            found += _values_of(name, scope)
            found += assignments.get(name, [])
        definitions += found
        text = "\n".join(found)
    return definitions


def _values_of(name: str, scope: dict[str, Any]) -> list[str]:
    """Return the text of the Snakefiles' variable or function of this name, and of the config value with this key."""
    config = scope.get("config")
    value = scope.get(name)
    texts = []
    # A module's config can be of any type.
    is_whole_config = name == "config" and not isinstance(config, Mapping)
    is_own_function = inspect.isfunction(value) and value.__globals__ is scope
    if is_whole_config or is_own_function or isinstance(value, str | Path):
        texts.append(_text_of(value))
    if isinstance(config, Mapping) and name in config:
        texts.append(_text_of(config[name]))
    return texts


def _assignments(rule: Any) -> dict[str, list[str]]:
    """Return the source of each assignment to a global variable, by the variable's name.

    A variable's value here is not enough: if it is read from the environment, it has another in the job.
    """
    sources: dict[str, list[str]] = {}
    for snakefile in {str(rule.snakefile), str(rule.workflow.main_snakefile)}:
        with contextlib.suppress(OSError, UnicodeError):
            text = Path(snakefile).read_text()
            for name, source in re.findall(r"^(\w+)[ \t]*=(.*)$", text, re.MULTILINE):
                sources.setdefault(name, []).append(source)
    return sources


def _without_comments(text: str) -> str:
    return re.sub(r"^[ \t]*#.*$", "", text, flags=re.MULTILINE)


# Values to digest. The digests are stored, so the order in these lists must stay.


def code_of(rule: Any) -> list[Any]:
    """Return the rule's code and software, as the Snakefile gives them."""
    return [rule.shellcmd or _run_block(rule), *_script_and_software(rule)]


def runtime_factors(rule: Any) -> list[Any]:
    """Return what the runtime of a rule's jobs depends on: its code, software, params and some of its resources."""
    resources = {name: given for name, given in declarations.as_written(rule).items() if name in _SPEED_RESOURCES}
    return [rule.shellcmd, _run_block(rule), *_script_and_software(rule), list(rule.params), resources]


def _script_and_software(rule: Any) -> list[Any]:
    script = _script(rule) or rule.script or rule.notebook
    return [script, rule.wrapper, rule.conda_env, rule.container_img]
