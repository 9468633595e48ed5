"""Digests of environment variables, which tell whether one has changed without giving away its value."""

import hashlib
import os
from collections.abc import Iterable, Mapping


def digest(name: str, value: str) -> str:
    return hashlib.blake2b(os.fsencode(f"{name}={value}"), digest_size=8).hexdigest()


def digests(environ: Mapping[str, str]) -> dict[str, str]:
    """Return each variable's digest, by its name."""
    return {name: digest(name, value) for name, value in environ.items()}


def folder_digests(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the digests of the variables that may name a folder, since their value is an absolute path."""
    return tuple(digest(name, value) for name, value in environ.items() if value.startswith("/"))


def folder_digests_in(options: Iterable[str]) -> tuple[str, ...]:
    """Return the same for the variables that a scheduler's options set, such as OUT in --export=ALL,OUT=/data."""
    found = []
    for option in options:
        for item in option.split(","):
            before, separator, path = item.partition("=/")
            if separator:
                name = before.rpartition("=")[2].strip()  # In --export=OUT=/data, the option's name comes first.
                found.append(digest(name, f"/{path}"))
    return tuple(found)
