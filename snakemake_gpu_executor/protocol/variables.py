"""Digests of environment variables, which tell whether one has changed without giving away its value."""

import hashlib
import os
from collections.abc import Iterable, Mapping


def digest(name: str, value: str) -> str:
    return hashlib.blake2b(os.fsencode(f"{name}={value}"), digest_size=8).hexdigest()


def digests(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: digest(name, value) for name, value in environ.items()}


def folder_digests(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The digests of the variables that may name a folder."""
    return tuple(digest(name, value) for name, value in environ.items() if value.startswith("/"))


def folder_digests_in(options: Iterable[str]) -> tuple[str, ...]:
    """The same for the variables that options set, as in --export=ALL,OUT=/data."""
    assignments = (item.partition("=/") for option in options for item in option.split(","))
    return tuple(digest(name.rpartition("=")[2].strip(), f"/{path}") for name, found, path in assignments if found)
