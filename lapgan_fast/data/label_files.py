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

Label = int | str | None
Record = dict[str, Any]  # one row of a table, by the names of its columns

MISSING_LABEL = -1  # Hugging Face's data sets give this for a label that is withheld.
# Spreadsheets write these encodings and delimiters, depending on the program and the locale.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = ",;\t|"
_BYTE_ORDER_MARK = "\ufeff"


def _text(content: bytes) -> str:
    decoded = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise ValueError("it is not text in UTF-8")
    return str(decoded).removeprefix(_BYTE_ORDER_MARK)


def _csv_records(content: bytes) -> Iterator[Record]:
    """Yield the rows below the header, which is the first row with a file_name column. A title may stand above it."""
    text = _text(content)
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        header = next((cells for cells in reader if "file_name" in _column_names(cells)), None)
        if header is None:
            continue
        columns = _column_names(header)
        for cells in reader:
            if any(cells[len(columns) :]):
                raise ValueError(f"line {reader.line_num} has more cells than the header")
            values = [cell.strip() for cell in cells]
            # Tables that were joined end to end repeat their header.
            if any(values) and cells != header:
                yield dict(zip(columns, values))
        return


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower().replace(" ", "_") for cell in cells]


def _jsonl_records(content: bytes) -> Iterator[Record]:
    lines = io.StringIO(_text(content), newline=None)
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = dict(json.loads(line))
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not a JSON object") from None
        yield record


def _parquet_records(content: bytes) -> Iterator[Record]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    columns = [name for name in ("file_name", "label") if name in table.schema_arrow.names]
    yield from table.read(columns).to_pylist()


_HUGGING_FACE = {"metadata.csv": _csv_records, "metadata.jsonl": _jsonl_records, "metadata.parquet": _parquet_records}
NAMES = (*_HUGGING_FACE, "dataset.json")


def _paths_and_labels(file_name: str, content: bytes) -> list[tuple[Any, Any]] | None:
    """Return each picture's path and label as the file writes them.

    The result is None for a file that says nothing of classes, and empty for one that says that there are none.
    """
    if file_name == "dataset.json":
        about = json.loads(_text(content))
        if not isinstance(about, dict) or "labels" not in about or isinstance(about["labels"], dict):
            return None  # Tools other than StyleGAN use this name too.
        return [(path, label) for path, label in about["labels"] or []]
    records = list(_HUGGING_FACE[file_name](content))
    if not any("file_name" in record for record in records) or not any("label" in record for record in records):
        return None
    return [(record.get("file_name"), record.get("label")) for record in records]


def _parse_label(value: Any) -> Label:
    """Return the same label for 3, "3" and 3.0, and None for a label that is empty or withheld."""
    if isinstance(value, (list, dict)):
        raise ValueError(f"a label must be one integer or name, not {value}; use `conditional=False` to ignore them")
    text = "" if value is None else str(value).strip()
    digits = text.removesuffix(".0")
    if digits.removeprefix("-").isdecimal():
        return None if int(digits) == MISSING_LABEL else int(digits)
    return text or None


def _read_file(tree: Tree, file: Name) -> list[tuple[Name, Label]] | None:
    """Return the pictures that one file lists, by their names in the tree, or None if it says nothing of classes."""
    folder = file[:-1]
    try:
        rows = _paths_and_labels(file[-1].lower(), tree.read(file))
        if rows is None:
            return None
        return [((*folder, *name_from_text(str(path))), _parse_label(label)) for path, label in rows]
    except (ValueError, TypeError, csv.Error) as error:
        raise ValueError(f"cannot read {tree.root.joinpath(*file)}: {error}") from error


def read(tree: Tree) -> dict[Name, Label] | None:
    """Return the label of each listed picture, or None if the tree has no file of labels."""
    labels: dict[Name, Label] = {}
    present = set(tree.names)
    has_label_file = False
    for file in (name for name in tree.names if name[-1].lower() in NAMES):
        where = tree.root.joinpath(*file)
        listed = _read_file(tree, file)
        if listed is None:
            warnings.warn(f"{where} gives no file_name and label for each picture, and is not used", stacklevel=2)
            continue
        has_label_file = True
        if missing := ["/".join(name) for name, _ in listed if name not in present]:
            raise ValueError(f"{where} lists pictures that are not there: {terminal.some_of(missing)}")
        for name, label in listed:
            if labels.setdefault(name, label) != label:
                raise ValueError(f"{where} gives {'/'.join(name)} two labels, {labels[name]} and {label}")
    return labels if has_label_file else None
