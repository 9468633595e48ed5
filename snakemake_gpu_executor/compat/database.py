"""Keeps SQLAlchemy, over a third of Snakemake's import, from loading until a job uses a metadata record."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

_RECORDS, _DATABASE = "snakemake.persistence", "snakemake.persistence.db"


class _PostponedClass:
    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    def __call__(self, *arguments: object, **options: object) -> object:
        return self._load()(*arguments, **options)

    def __getattr__(self, name: str) -> object:
        return getattr(self._load(), name)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._load(),)

    def __or__(self, other: object) -> object:
        return Any  # for annotations


def import_snakemake() -> None:
    """If a later Snakemake needs more than these stand-ins offer, its ordinary import follows."""
    if "sqlalchemy" in sys.modules:
        return
    model: Any = type("SQLModel", (), {})
    with contextlib.suppress(Exception):
        with (
            _stand_in("sqlalchemy", Column=_nothing, JSON=None),
            _stand_in("sqlmodel", Field=_nothing, SQLModel=model),
        ):
            records = importlib.import_module(_RECORDS)
        for name in (record.__name__ for record in model.__subclasses__()):
            setattr(records, name, _PostponedClass(functools.partial(_real_record, name)))
        database = _PostponedClass(lambda: importlib.import_module(_DATABASE).DbPersistence)
        with _stand_in(_DATABASE, DbPersistence=database):
            importlib.import_module("snakemake.api")


@functools.cache
def _real_record(name: str) -> Any:
    """From a second copy of the module, since the first one's other classes are in use."""
    spec: Any = importlib.util.find_spec(_RECORDS)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return getattr(copy, name)


@contextlib.contextmanager
def _stand_in(name: str, **contents: object) -> Iterator[None]:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)
    try:
        yield
    finally:
        del sys.modules[name]


def _nothing(*arguments: object, **options: object) -> None:
    pass
