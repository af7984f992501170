"""A list of trials in a file: CSV as a spreadsheet saves it, JSON Lines, JSON or YAML. Values stay text."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..agent.core.errors import InputError
from . import document, words
from .convert import Converter
from .findings import BadValueError, raise_errors, shown
from .text import read_text

MAX_BYTES = 64 << 20
_DELIMITERS = ",;\t|"
_LINES_ABOVE_THE_HEADER = 20
# 0,001 and 1,000 are numbers to a spreadsheet, and something else to a program.
_HAS_COMMA = re.compile(r"[+-]?\d+(\.\d{3})*,\d+([eE][+-]?\d+)?|[+-]?\d{1,3}(,\d{3})+(\.\d+)?")
_UNIT = re.compile(r"|[-\u2013\u2014%]|[(\[][^\d,]{1,12}[)\]]|[mµn]?s|min|h|[KMGT]i?B")
_BLANK = {"", "-", "[-]", "(-)"}  # what a column without a unit has
_NOT_SPACE = re.compile(r"\S")
_CELL_ERROR = re.compile(r"#(N/A|REF!|DIV/0!|VALUE!|NAME\?|NUM!|NULL!|##+)")

Row = tuple[str, dict[str, str]]  # where it was written, and its values


class Table(NamedTuple):
    names: list[str]
    rows: list[list[str]]


def table_of(rows: Iterator[Row], source: str) -> Table:
    """Every trial must have the same parameters."""
    table = Table([], [])
    for place, values in rows:
        if not table.rows:
            table.names.extend(values)
        if odd := values.keys() ^ table.names:
            problem = f"has {min(odd)}, which the first lacks" if min(odd) in values else f"has no {min(odd)}"
            raise InputError(f'{place}: this trial {problem}. Give every trial every parameter, if only as "".')
        table.rows.append([values[name] for name in table.names])
    if not table.names:
        raise InputError(f"{source}: there is no trial in it. Add one.")
    return table


def read(path: Path, used: Collection[str], decimal_comma: bool | None) -> Table:
    """`used` are the variables that the job names, by which a header is told from a title."""
    kind = path.suffix.lower()
    if kind in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: this is a spreadsheet's own format. Save it as CSV.")
    text = read_text(path, MAX_BYTES)
    if "\0" in text:
        raise InputError(f"{path}:{text.count(chr(10), 0, text.index(chr(0))) + 1}: this is not text. Save it as CSV.")
    if kind in (".yaml", ".yml"):
        return table_of(_yaml_rows(text, str(path)), str(path))
    if kind in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(("{", "[{")):
        return table_of(_json_rows(text, str(path)), str(path))
    return _csv_table(text, str(path), used, decimal_comma)


def _yaml_rows(text: str, source: str) -> Iterator[Row]:
    tree, converter = document.parse(text, source), Converter()
    for item in tree.value if isinstance(tree.value, list) else [tree]:
        try:
            if item is tree:
                raise BadValueError("this is not a list of trials.", "")
            values = converter.mapping(item, None)
        except BadValueError as bad:
            raise InputError(f"{item.place}: {bad.problem} Write each trial as '- {{lr: 1e-4}}'.") from None
        raise_errors(converter.findings)
        yield item.place, values


def _once_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return values


def _json_rows(text: str, source: str) -> Iterator[Row]:
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_once_each)
    start, line = 0, 1
    while start_of_value := _NOT_SPACE.search(text, start):
        line += text.count("\n", start, start_of_value.start())
        try:
            value, start = decoder.raw_decode(text, start_of_value.start())
        except (ValueError, RecursionError) as error:
            problem, line = getattr(error, "msg", error), getattr(error, "lineno", line)
            raise InputError(f"{source}:{line}: this is not JSON ({problem}). Mend it.") from None
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{source}:{line}" + (f", item {number}" if isinstance(value, list) else "")
            if not isinstance(item, dict) or any(isinstance(each, list | dict) for each in item.values()):
                problem = 'a trial is an object of plain values, such as {"lr": 1e-4}.'
                raise InputError(f"{place}: {problem} Quote a list.")
            yield place, {name: each if isinstance(each, str) else json.dumps(each) for name, each in item.items()}
        line += text.count("\n", start_of_value.start(), start)


def _name(cell: str) -> str:
    return re.sub(r"[-\s]+", "_", cell.strip())


def _find_header(lines: list[str], source: str, used: Collection[str]) -> tuple[int, str]:
    """Its index, and the delimiter: the reading in which it has most of the job's variables, else most cells."""
    stated = re.fullmatch(r'"?sep=(.)"?\s*', lines[0])
    readings = []
    for index, line in islice(((at, each) for at, each in enumerate(lines) if each.strip()), _LINES_ABOVE_THE_HEADER):
        for delimiter in stated[1] if stated else _DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            names = list(filter(None, map(_name, cells)))
            merit = (len(set(names).intersection(used)), len(names), line.count(delimiter))
            readings += [(merit, index, delimiter)] if names and not (stated and not index) else []
    if not readings:
        raise InputError(f"{source}: there is no trial in it. Write a line of names, then a line for each trial.")
    best = max(merit[:2] for merit, _, _ in readings)
    index = next(index for merit, index, _ in readings if merit[:2] == best)
    return max((each for each in readings if each[1] == index), key=lambda each: each[0])[1:]


def _csv_table(text: str, source: str, used: Collection[str], decimal_comma: bool | None) -> Table:
    lines = text.split("\n")
    start, delimiter = _find_header(lines, source, used)
    rest = (f"{line}\n" for line in lines[start:])
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    last = start
    try:
        header = [_name(cell) for cell in next(reader)]
        columns = [at for at, name in enumerate(header) if name]
        table = Table([header[at] for at in columns], [])
        for name in table.names:
            if not words.NAME.fullmatch(name) or table.names.count(name) > 1:
                fix = "The first line of the table must name each column once, in letters, digits and _."
                raise InputError(f"{source}:{start + 1}: {shown(name)} cannot name a parameter. {fix}")
        last = start + reader.line_num
        for cells in reader:
            first, last = last, start + reader.line_num
            if any(cell != cell.strip() for cell in cells):  # spaces count only inside quotes
                raw = "\n".join(lines[first:last])
                cells = [cell if f'"{cell.replace(chr(34), chr(34) * 2)}"' in raw else cell.strip() for cell in cells]
            if not table.rows and any(cells) and all(map(_UNIT.fullmatch, cells)) and {*cells} & _BLANK:
                raise InputError(f"{source}:{first + 1}: this looks like a line of units. Remove it.")
            if any(cells):
                table.rows.append(_row(cells, header, columns, f"{source}:{first + 1}", decimal_comma))
    except csv.Error as error:
        raise InputError(f"{source}:{last + 1}: this is not CSV ({error}). Check its quotes.") from None
    if not table.rows:
        raise InputError(f"{source}: there is no trial under its header. Add one.")
    return table


def _row(cells: list[str], header: list[str], columns: list[int], place: str, decimal_comma: bool | None) -> list[str]:
    if len(cells) <= columns[-1] or sum(map(bool, cells)) != sum(bool(cells[at]) for at in columns):
        fix = "Give each column a value, and put one that holds the delimiter in quotes."
        raise InputError(f"{place}: its cells do not fit the {len(columns)} named columns. {fix}")
    values = [cells[at] for at in columns]
    if [_name(value) for value in values] == [header[at] for at in columns]:
        raise InputError(f"{place}: the header is repeated here. Remove this line.")
    if re.fullmatch(r"(grand |sub)?total:?|summe?:?", next(filter(None, values)), re.IGNORECASE) and not all(values):
        raise InputError(f"{place}: this looks like a line of totals. Remove it.")
    for at, value in enumerate(values):
        if value[:1] == "#" and _CELL_ERROR.fullmatch(value):
            raise InputError(f"{place}: {value} is a spreadsheet's error. Mend that cell.")
        if "," in value and decimal_comma is not False and _HAS_COMMA.fullmatch(value):
            if not decimal_comma:
                fix = "Set sweep.decimal_comma to true to make it a point, or to false to leave such values alone."
                raise InputError(f"{place}: the comma in {shown(value)} may be a decimal one. {fix}")
            values[at] = value.replace(".", "").replace(",", ".")
    return values
