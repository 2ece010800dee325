"""Records that a program holds. A plan reads its data again as it runs and resumes, so they become a file."""

import datetime
import decimal
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._errors import Error
from ._values import Source

FOLDER = ".ftc-records"


def as_sources(value: Any, root: Path) -> object:
    """A value of `data.source`, with the path of a file under `root` in the place of any records."""
    if isinstance(value, Source):
        settings = dict(zip(["path"], value.values), **value.settings)
        return Source(**settings | {"path": as_sources(settings.get("path"), root)})
    if isinstance(value, Mapping):
        remedy = 'give one split, as in `data["train"]`, or a list of records'
        raise Error(f"a `{type(value).__name__}` is no source of records", remedy, field="data.source")
    if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable):
        return value
    if isinstance(value, list | tuple) and value and not _is_record(value[0]):
        return [as_sources(entry, root) for entry in value]
    return _write(value, root)


def _is_record(entry: object) -> bool:
    """A record may be a bare list of messages."""
    if isinstance(entry, list) and entry and isinstance(entry[0], Mapping):
        return "role" in entry[0] or "from" in entry[0]
    return isinstance(entry, Mapping)


def _plain(value: Any) -> object:
    """Arrays become lists. What has no form as text, such as a picture, is an error only if it is read."""
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else {}


def _write(records: Any, root: Path) -> str:
    # Iterating over a table of pandas gives the names of its columns.
    if hasattr(records, "iterrows"):
        records = records.astype(object).where(records.notna(), None).to_dict("records")
    folder = root / FOLDER
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts, "records")
        with draft.open("wb") as file:
            for record in records:
                line = json.dumps(dict(record) if isinstance(record, Mapping) else record, default=_plain)
                file.write(data := f"{line}\n".encode())
                digest.update(data)
        name = f"{FOLDER}/{digest.hexdigest()[:16]}.jsonl"
        draft.replace(root / name)
    return name
