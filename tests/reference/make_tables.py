"""Remakes formats/tests/fixtures/tables: three model-written chats, as pyarrow and datasets write them."""

import datetime
import json
import shutil
from pathlib import Path
from typing import Any

import datasets
import openpyxl
import pyarrow as pa
from pyarrow import feather, parquet

FIXTURES = Path(__file__).resolve().parents[2] / "formats/tests/fixtures/tables"


def chat(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    call = {"function": {"name": name, "arguments": arguments}}
    return {
        "messages": [
            {"role": "user", "content": f"Use {name}, s'il te plaît."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
    }


# The calls' keys differ, so a table gives each the others' as nulls.
RECORDS: list[dict[str, Any]] = [
    chat("tide", {"port": "Brest", "days": [1, 2]}),
    {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi.\nWhat now?"}]},
    chat("wind", {"above": 2.5, "gusts": True}),
]


def write_workbooks() -> None:
    book = openpyxl.Workbook()
    book.active.append(["These questions are about tides."])
    sheet = book.create_sheet("train")
    rows = [
        ["Questions"],
        [],
        [None, "Prompt", "Completion", "checked"],
        [None, 'a, "b" <&>', "é\nc", "#N/A", "a note"],
        [],
        [None, 7, 0.1 + 0.2],
        [None, datetime.date(2024, 2, 29), True],
        [None, datetime.datetime(2024, 2, 29, 8, 5), datetime.time(8, 5)],
    ]
    for row in rows:
        sheet.append(row)
    copy = book.copy_worksheet(sheet)
    copy.title = "test"
    book.save(FIXTURES / "two-sheets.xlsx")
    copy.sheet_state = "hidden"
    book.save(FIXTURES / "sheet.xlsx")


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    write_workbooks()
    (FIXTURES / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    table = pa.Table.from_pylist(RECORDS)
    table = table.append_column("picture", pa.array([b"\xff\x00"] * 3))
    table = table.append_column("seen", pa.array([1, 2, None], pa.timestamp("ns")))
    table = table.append_column("kind", pa.array(["a", "b", "a"]).dictionary_encode())
    for codec in ["snappy", "gzip", "zstd", "lz4", "brotli", "none"]:
        parquet.write_table(table, FIXTURES / f"{codec}.parquet", 2, compression=codec, store_schema=False)
    texts = {"role": "DELTA_BYTE_ARRAY", "content": "DELTA_LENGTH_BYTE_ARRAY"}
    parquet.write_table(
        table.select(["messages"]),
        FIXTURES / "delta.parquet",
        compression="none",
        store_schema=False,
        use_dictionary=False,
        data_page_version="2.0",
        column_encoding={f"messages.list.element.{key}": encoding for key, encoding in texts.items()},
    )
    for codec in ["lz4", "zstd"]:
        feather.write_feather(table, FIXTURES / f"{codec}.arrow", compression=codec, chunksize=2)

    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    as_json = datasets.Dataset.from_list(RECORDS, features=features)
    as_json.to_parquet(FIXTURES / "json.parquet")
    splits = datasets.DatasetDict({"train": as_json, "test": as_json.select([1])})
    splits.save_to_disk(FIXTURES / "saved", num_shards={"train": 2, "test": 1})


if __name__ == "__main__":
    main()
