"""Save one table in each format, and read examples from it with no tokenizer."""

import csv
import json

from gptlab.config.schema import DataConfig, FinetuningConfig
from gptlab.data.chat.doubts import Doubts
from gptlab.data.chat.layouts import Example, ExampleFields, read_examples
from gptlab.data.documents import Documents
from gptlab.data.readers import Tally, json_rows, json_stream
from gptlab.data.sources import whole_source

TABLE_FORMATS = ("csv", "xlsx", "jsonl", "parquet")


def stream_json_from(monkeypatch, characters):
    """Treat a JSON file, and a list in it, as huge from this size on."""
    monkeypatch.setattr(json_rows, "LARGEST_LOADED_CHARACTERS", characters)
    monkeypatch.setattr(json_rows, "LONGEST_HELD_CHARACTERS", characters)
    monkeypatch.setattr(json_stream, "_BLOCK_CHARACTERS", characters // 8)


def save_table(path, rows):
    """Write the rows in the format that the suffix names."""
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".xlsx":
        import openpyxl

        book = openpyxl.Workbook()
        book.active.append(list(rows[0]))
        for row in rows:
            book.active.append(list(row.values()))
        book.save(path)
    elif path.suffix == ".parquet":
        import pyarrow
        from pyarrow import parquet

        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows), encoding="utf-8")
    return path


def examples_in(path, **keys):
    """The file's examples under these `finetune` keys, and the tally of reading it."""
    config, tally = FinetuningConfig(**keys), Tally()
    documents = Documents(whole_source(DataConfig(path=str(path))), tally)
    examples = list(
        documents.read(
            ExampleFields(config, "auto"),
            lambda name, kind, rows: read_examples(name, kind, rows, config, "auto", tally, Doubts()),
            lambda name, _number, chunks: Example(name, "", "".join(chunks)),
        )
    )
    if documents.refusal:
        raise documents.refusal
    return examples, tally
