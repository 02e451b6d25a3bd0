"""Labels that a file gives to the pictures beside it: Hugging Face's metadata.* and StyleGAN's dataset.json."""

import csv
import io
import json
import warnings
from collections.abc import Iterator
from typing import Any

import charset_normalizer

from lapgan_fast import terminal
from lapgan_fast.data.trees import Name, Tree, name_from_text

Rows = list[tuple[Any, Any]]  # a picture's path below the file's folder, and its label or None

_DELIMITERS = ",;\t|"


def _text(content: bytes) -> str:
    decoded = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None:
        raise ValueError("it is not text in UTF-8")
    return str(decoded).removeprefix("\ufeff")


def _csv_records(content: bytes) -> Iterator[dict[str, Any]]:
    """From below the header, which is the first row with a file_name column."""
    text = _text(content)
    for delimiter in _DELIMITERS:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for row in rows:
            header = [cell.strip().lower().replace(" ", "_") for cell in row]
            if "file_name" in header:
                for cells in rows:
                    if any(cells[len(header) :]):
                        raise ValueError(f"line {rows.line_num} has more cells than the header")
                    if any(cell.strip() for cell in cells) and cells != row:
                        yield dict(zip(header, map(str.strip, cells)))
                return
    yield {}


def _jsonl_records(content: bytes) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(io.StringIO(_text(content), newline=None), 1):
        try:
            yield from [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not a JSON object") from None


def _parquet_records(content: bytes) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    yield from table.read([name for name in ("file_name", "label") if name in table.schema_arrow.names]).to_pylist()


_HUGGING_FACE = {"metadata.csv": _csv_records, "metadata.jsonl": _jsonl_records, "metadata.parquet": _parquet_records}
NAMES = (*_HUGGING_FACE, "dataset.json")


def _rows(file_name: str, content: bytes) -> Rows | None:
    """None for a file that says nothing of classes, and no rows for one that says that there are none."""
    if file_name == "dataset.json":
        about = json.loads(_text(content))
        if not isinstance(about, dict) or "labels" not in about or isinstance(about["labels"], dict):
            return None  # Other tools use this name too.
        return [(path, label) for path, label in about["labels"] or []]
    records = list(_HUGGING_FACE[file_name](content))
    if not any("file_name" in record for record in records) or not any("label" in record for record in records):
        return None
    return [(record.get("file_name"), record.get("label")) for record in records]


def _label(value: Any) -> int | str | None:
    """One spelling for 3, "3" and 3.0. A missing label is empty, or -1 as in Hugging Face's data sets."""
    if isinstance(value, (list, dict)):
        raise ValueError(f"a label must be one integer or name, not {value}; use `conditional=False` to ignore them")
    text = "" if value is None else str(value).strip()
    whole = text.removesuffix(".0")
    if whole.removeprefix("-").isdecimal():
        return None if int(whole) == -1 else int(whole)
    return text or None


def read(tree: Tree) -> dict[Name, int | str | None] | None:
    """The label of each listed picture, or None if the tree has no file of labels."""
    labels: dict[Name, int | str | None] = {}
    present, found = set(tree.names), False
    for file in (name for name in tree.names if name[-1].lower() in NAMES):
        where = tree.root.joinpath(*file)
        try:
            rows = _rows(file[-1].lower(), tree.read(file))
            listed = [((*file[:-1], *name_from_text(str(path))), _label(label)) for path, label in rows or []]
        except (ValueError, TypeError, csv.Error) as error:
            raise ValueError(f"cannot read {where}: {error}") from error
        if rows is None:
            warnings.warn(f"{where} gives no file_name and label for each picture, and is not used", stacklevel=2)
        found = found or rows is not None
        if missing := ["/".join(name) for name, _ in listed if name not in present]:
            raise ValueError(f"{where} lists pictures that are not there: {terminal.some_of(missing)}")
        for name, label in listed:
            if labels.setdefault(name, label) != label:
                raise ValueError(f"{where} gives {'/'.join(name)} two labels, {labels[name]} and {label}")
    return labels if found else None
