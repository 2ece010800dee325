"""A job, as its user describes it."""

from collections.abc import Callable, Iterator
from os import PathLike

from . import _ftc
from ._call import Call
from ._plan import Plan
from ._records import as_sources
from ._results import Event
from ._values import absolute, of_field

_TABLES = {"model", "data", "train", "sharding", "target", "output", "adapter", "train.optimizer"}


def _settings(field: str, value: object) -> Iterator[tuple[str, object]]:
    if field in _TABLES and type(value) is dict:
        for name, entry in value.items():
            yield from _settings(f"{field}.{name}", entry)
    else:
        yield f"{field}.source" if field in ("model", "data") else field, value


class Spec:
    """A job, with the fields of a spec file as keywords. Relative paths start at `root`.

    A table is a dict, and a choice is one of this module's classes or, if it has no settings, its name.
    `model` and `data` may also be just their `source`, and data may be a list of dicts or a `datasets.Dataset`.

    >>> Spec(model="org/model", data=records, quantize=Nf4(), train={"epochs": 2, "schedule": "Linear"})
    """

    def __init__(self, model: object, data: object = None, *, root: str | PathLike[str] = ".", **fields: object):
        self._native = _ftc.Spec.parse("Spec(model: (), data: ())", absolute(root))
        for field, value in {"model": model, **({} if data is None else {"data": data}), **fields}.items():
            self.set(field, value)

    @classmethod
    def load(cls, file: str | PathLike[str]) -> "Spec":
        """Reads a spec file, or an Axolotl or alignment-handbook config. Its paths are relative to its folder."""
        return cls._of(_ftc.Spec.load(absolute(file)))

    @classmethod
    def parse(cls, text: str, root: str | PathLike[str] = ".") -> "Spec":
        return cls._of(_ftc.Spec.parse(text, absolute(root)))

    @classmethod
    def _of(cls, native: _ftc.Spec) -> "Spec":
        spec = cls.__new__(cls)
        spec._native = native
        return spec

    def set(self, field: str, value: object) -> "Spec":
        """Sets the field at a path such as `train.optimizer.lr`, or some fields of a table. An error changes nothing."""
        changed = self._native.copy()
        for path, entry in _settings(field, value):
            if path in ("data.source", "data.eval_source"):
                entry = as_sources(entry, changed.root())
            changed.set(path, of_field(path.rpartition(".")[2], entry))
        self._native = changed
        return self

    def compile(
        self, *, no_data: bool = False, threads: int | None = None, on_event: Callable[[Event], object] | None = None
    ) -> Plan:
        """Reads the model's config and the data, but no weights, and makes a verified plan."""
        native = self._native
        return Plan(Call(on_event, threads, can_stop=False).run(lambda call: native.compile(call, no_data)))

    def __str__(self) -> str:
        """The text of a spec file."""
        return self._native.text()

    def __repr__(self) -> str:
        return f"ftc.Spec.parse({str(self)!r})"
