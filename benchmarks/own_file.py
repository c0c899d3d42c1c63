"""Read a user's CSV or Parquet file for `compare.py`, and report how each column was parsed."""

import copy
import csv
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

MISSING_VALUES = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"]
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "t": 1.0, "false": 0.0, "no": 0.0, "f": 0.0}
# Digits with nothing but signs, separators, an exponent and currency around them.
NUMBER_LIKE_PATTERN = r"[\W_]*(?:[A-Z]{3} )?\d[\d\W_]*(?:[eE][-+]?\d+| [A-Z]{3})?"
WEEKDAY_PATTERN = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
MONTH_PATTERN = (
    r"jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
# Dates and times with letters, which NUMBER_LIKE_PATTERN does not match. Case is ignored.
DATE_PATTERNS = (
    # 2012-01-01T06:16, 1/2/2012 6:16 PM, 20120101T0616Z, 2012年1月1日 and 06:16 UTC.
    r"(?:[^\W\d]+\W+)?(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})(?:[T\s,].*|Z)?",
    r"\d{8}T\d{2,6}.*|\d{4}\s?[年년]\s?\d\d?\s?[月월].*",
    r"(?:[\d\W]*[\sT])?\d\d?:\d\d[\d\W]*(?:[ap]\.?m\.?)?\s?(?:[a-z]{1,4}[\d\W]*)?",
    # 01-Jan-12, 01JAN2012:06:16, Jan-12, and Sunday, January 1st, 2012 at 6:16.
    rf"(?=.*\d)(?:(?:{WEEKDAY_PATTERN})\W+)?(?:\d+(?:st|nd|rd|th)?\W*(?:of )?)?(?:{MONTH_PATTERN})"
    r"(?:\W*\d++(?:st|nd|rd|th)?)*\.?(?:[T\s,].*\d:\d\d.*|:\d\d.*)?",
    # A month name in any language, between a day and a year: 1. März 2012 and 01-janv.-12.
    r"\d\d?\.?\s(?:de\s)?[^\W\d]{3,}\.?\s(?:de\s)?(?:19|20)\d\d(?:\W.*)?",
    r"[0-3]?\d-[^\W\d]{3,5}\.?-(?:19|20)?\d\d(?:\s.*)?",
    # 2012Q1, Q1 2012, 2012-W05 and 2012M01.
    r"(?:19|20)\d\d\W?[QWM]\d\d?(?:-\d)?|Q[1-4]\W?(?:19|20)\d\d",
)
# 950 or 1.250, but not 0.125 or 1.25.
THOUSANDS_PATTERN = r"[-+]?(?:\d{1,3}|[1-9]\d{0,2}\.\d{3})"
# Column names of a saved pandas index: in a CSV, in a round-tripped CSV, and in Parquet.
SAVED_INDEX_PATTERN = r"|Unnamed: \d+(?:\.\d+)?|__index_level_\d+__"


class Table(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray | None
    times: pd.Series | None


def add_arguments(parser):
    add_argument = parser.add_argument
    column_list_kwargs = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    add_argument("file", type=Path)
    add_argument("--target", required=True, help="the column to predict")
    add_argument("--positive", help="the positive label, unless it is 1, true or yes")
    add_argument("--weight", help="a column of sample weights or frequency weights")
    add_argument("--drop", help="columns to leave out", **column_list_kwargs)
    add_argument(
        "--categories", help="columns of codes, which are not amounts", **column_list_kwargs
    )
    add_argument("--groups", metavar="COLUMN", help="keep the rows of each group in one fold")
    add_argument("--time", metavar="COLUMN", help="train on the past, and test on the future")
    add_argument("--time-format", help="such as %%d/%%m/%%Y, unless times are numbers or ISO 8601")
    add_argument(
        "--missing",
        help="more ways to write a missing value",
        **column_list_kwargs | {"metavar": "TEXT"},
    )
    add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="a CSV's decimal point or comma"
    )
    add_argument(
        "--thousands", choices=list(".,' "), metavar="MARK", help="a CSV's thousands separator"
    )
    add_argument(
        "--separator", help="what separates a CSV's columns, if the header does not show it"
    )
    add_argument("--skip", type=int, default=0, metavar="N", help="lines above a CSV's header")
    add_argument(
        "--encoding", default="utf-8", help="a CSV's encoding, such as latin-1, cp1252 or utf-16"
    )


def is_parquet(path):
    return path.suffix.lower() in (".parquet", ".pq")


def read_parquet(options):
    with options.file.open("rb") as file:
        return pq.ParquetFile(file).read().to_pandas(ignore_metadata=True)


def read_csv(options):
    """Return every field as a string, because parsing 1.250 would hide that it may mean 1250."""
    layout_hint = "Each row needs the header's fields. Use --skip for a title, or give --separator."
    # Excel starts UTF-8 with a byte-order mark, which pandas would keep as an index's name.
    encoding = "utf-8-sig" if options.encoding.lower() in ("utf-8", "utf8") else options.encoding
    try:
        raw_frame = pd.read_csv(
            options.file.absolute(),
            sep=options.separator,
            engine="python",
            encoding=encoding,
            skiprows=options.skip,
            header=None,
            dtype=object,
            keep_default_na=False,
        )
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"The file cannot be read as {options.encoding}: {error}. "
            "Give its --encoding, such as latin-1, cp1252 or utf-16."
        ) from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{str(error).rstrip('.')}. {layout_hint}") from error
    # An empty field is "", so only the fields that a short row lacks are missing.
    short_rows = raw_frame[raw_frame.iloc[:, -1].isna()]
    if len(short_rows):
        fields = short_rows.iloc[0].dropna().tolist()
        row_number = short_rows.index[0] + options.skip + 1
        raise ValueError(
            f"Expected {raw_frame.shape[1]} fields in row {row_number}, "
            f"saw {len(fields)}: {fields}. {layout_hint}"
        )
    raw_frame = raw_frame.astype(str).apply(lambda column: column.str.strip())
    rows = raw_frame.iloc[1:]
    rows = rows.mask(rows.isin(MISSING_VALUES + options.missing))
    return rows.set_axis(raw_frame.iloc[0].tolist(), axis=1)


def read_frame(options):
    """Return the frame without unnamed columns, such as a saved index, and their count."""
    frame = read_parquet(options) if is_parquet(options.file) else read_csv(options)
    is_named = [not re.fullmatch(SAVED_INDEX_PATTERN, name) for name in frame.columns]
    named_frame = frame.loc[:, is_named].dropna(how="all").reset_index(drop=True)
    if named_frame.empty:
        raise ValueError("The file has no rows under a header. Use --skip for lines above it.")
    if named_frame.columns.has_duplicates:
        name = named_frame.columns[named_frame.columns.duplicated()][0]
        raise ValueError(f"Two columns are named {name!r}. Rename one.")
    return named_frame, is_named.count(False)


def parse_numbers(text, options):
    """Parse strings as floats. Invalid numbers and zero-padded codes such as 007 become NaN."""
    decimal = options.decimal or ("," if options.thousands == "." else ".")
    if decimal == options.thousands:
        raise ValueError("--decimal and --thousands must differ.")
    integer_pattern = r"0|[1-9]\d*"
    if options.thousands:
        integer_pattern += rf"|[1-9]\d{{0,2}}(?:[{options.thousands}]\d{{3}})+"
    number_pattern = rf"(?:(?:{integer_pattern})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?"
    numeric_text = text.where(
        text.str.fullmatch(rf"[-+]?(?:{number_pattern}|inf|infinity)", case=False)
    )
    if options.thousands:
        numeric_text = numeric_text.str.replace(options.thousands, "")
    return numeric_text.str.replace(decimal, ".").astype(float)


def infer_column_type(column, options):
    """Return a column as floats if it holds only numbers or booleans, otherwise unchanged."""
    inferred_type = pd.api.types.infer_dtype(column.dropna())
    if inferred_type in ("decimal", "boolean"):
        return column.astype(float)
    if inferred_type != "string" or is_parquet(options.file):
        return column
    text = column.dropna()
    if text.str.lower().isin(BOOLEAN_VALUES).all():
        return column.str.lower().map(BOOLEAN_VALUES).astype(float)
    numbers = parse_numbers(text, options)
    if numbers.isna().any():
        return column
    with_point = text[text.str.contains(".", regex=False)]
    is_undeclared = not (options.decimal or options.thousands)
    if is_undeclared and len(with_point) and text.str.fullmatch(THOUSANDS_PATTERN).all():
        raise ValueError(
            f"{column.name!r} has values such as {with_point.iloc[0]!r}, where the point may "
            "mark thousands or decimals. Specify '--thousands .' or '--decimal .'"
        )
    return numbers.reindex(column.index)


def check_no_missing(column):
    if column.isna().any():
        raise ValueError(f"{column.name!r} is empty in {column.isna().sum()} rows. Remove them.")
    return column


def normalize_label(value):
    """Return a canonical label, so that 1, 1.0, true and yes compare equal, as do 2 and 2.0."""
    text = unicodedata.normalize("NFC", str(value).strip())
    if re.fullmatch(r"[-+]?\d+(?:[.,]0*)?", text):
        return float(text.replace(",", "."))
    return BOOLEAN_VALUES.get(text.lower(), text)


def parse_target(column, positive):
    labels = {value: normalize_label(value) for value in check_no_missing(column).unique().tolist()}
    label_description = f"{column.name!r} has the labels {', '.join(map(repr, sorted(labels)[:6]))}"
    classes = set(labels.values())
    if len(classes) != 2:
        raise ValueError(f"The target needs two labels, but {label_description}.")
    if positive is None and classes not in ({0, 1}, {-1, 1}):
        raise ValueError(f"{label_description}. Specify the positive label with --positive.")
    pos_label = normalize_label(positive or 1)
    if pos_label not in classes:
        raise ValueError(f"--positive is {positive!r}, but {label_description}.")
    return column.isin([value for value in labels if labels[value] == pos_label]).to_numpy(bool)


def parse_feature(column, options):
    if column.name in options.categories:
        return column.astype("category")
    column = infer_column_type(column, options)
    if pd.api.types.is_numeric_dtype(column) or column.isna().all():
        return column.astype(float)
    if pd.api.types.infer_dtype(column.dropna()) not in ("string", "categorical"):
        raise ValueError(
            f"{column.name!r} is neither numbers nor text. Name it in --time or --drop."
        )
    text = column.dropna().astype(str).str.strip().str.normalize("NFC")
    text = text[text != ""]
    is_number = text.str.fullmatch(NUMBER_LIKE_PATTERN)
    if is_number.mean() > 0.5:
        invalid = text[parse_numbers(text, options).isna()]
        raise ValueError(
            f"{column.name!r} looks like numbers or dates, but values such as "
            f"{[*invalid, *text][0]!r} make it text. Use --decimal, --thousands or --missing, save "
            "it as plain numbers, or name it in --categories, --time or --drop."
        )
    check_not_dates(text)
    return text.reindex(column.index).astype("category")


def check_not_dates(text):
    """Raise ValueError if most values are dates or times, which would each become a category."""
    pattern = re.compile("|".join(DATE_PATTERNS), re.IGNORECASE)
    dates = [value for value in text.unique() if pattern.fullmatch(value)]
    if text.isin(dates).mean() > 0.5:
        raise ValueError(
            f"{text.name!r} looks like dates or times, such as {dates[0]!r}. "
            "Name it in --time, --drop or --categories."
        )


def parse_weights(column, options):
    weights = infer_column_type(check_no_missing(column), options)
    if not pd.api.types.is_numeric_dtype(weights):
        raise ValueError(
            f"The weight {column.name!r} was read as text. Use --decimal or --thousands."
        )
    return weights.to_numpy(float)


def parse_times(column, options):
    """Return numbers or dates. The order of day and month is never guessed."""
    values = (
        check_no_missing(column)
        if options.time_format
        else infer_column_type(check_no_missing(column), options)
    )
    is_number = pd.api.types.is_numeric_dtype(values) and not options.time_format
    if is_number or pd.api.types.is_datetime64_any_dtype(values):
        return values
    text = values.astype(str)
    times = pd.to_datetime(text, format=options.time_format or "ISO8601", utc=True, errors="coerce")
    invalid = text[times.isna()]
    if len(invalid):
        raise ValueError(
            f"The time {column.name!r} has values such as {invalid.iloc[0]!r}, which are not "
            f"{options.time_format or 'numbers or dates like 2024-01-31'}. "
            "Give their --time-format, such as %d/%m/%Y."
        )
    return times


def match_column_name(name, columns):
    """Return the column that equals `name`, or else the only one that does in another case."""
    if name is None or name in columns:
        return name
    matches = [column for column in columns if fold_case(column) == fold_case(name)]
    if len(matches) > 1:
        raise ValueError(f"{name!r} matches the columns {matches}. Use the exact letter case.")
    return matches[0] if matches else name


def fold_case(text):
    return unicodedata.normalize("NFD", text).casefold()


def resolve_column_names(options, columns):
    """Return a copy of `options` whose column names are spelled as in `columns`."""
    resolved = copy.copy(options)
    for option in ("target", "weight", "groups", "time"):
        setattr(resolved, option, match_column_name(getattr(options, option), columns))
    for option in ("drop", "categories"):
        names = [match_column_name(name, columns) for name in getattr(options, option)]
        setattr(resolved, option, names)
    return resolved


def get_column_roles(frame, options):
    """Return the role of each non-feature column."""
    roles = dict.fromkeys(options.drop, "dropped")
    roles |= {options.weight: "the weight", options.groups: "the groups", options.time: "the time"}
    roles[options.target] = "the target"
    roles.pop(None, None)
    for name in [*roles, *options.categories]:
        is_dropped_index = name in options.drop and re.fullmatch(SAVED_INDEX_PATTERN, name)
        if name not in frame and not is_dropped_index:
            raise ValueError(
                f"There is no column {name!r}. The header reads as {list(frame)}. "
                "If that is wrong for a CSV, use --skip, --separator or --encoding."
            )
    if options.time_format and not options.time:
        raise ValueError("--time-format needs --time.")
    if set(frame) <= set(roles):
        raise ValueError("No feature columns remain after --target, --drop and the other options.")
    return roles


def describe_column(column):
    if column.dtype == float:
        description = f"numbers from {column.min():g} to {column.max():g}"
    else:
        description = f"{column.nunique()} categories"
    return f"{description}, {column.isna().sum()} missing"


def load_table(options):
    """Return the file as a `Table`, and print how each column was parsed."""
    frame, n_unnamed = read_frame(options)
    options = resolve_column_names(options, frame.columns)
    roles = get_column_roles(frame, options)
    y = parse_target(frame[options.target], options.positive)
    weights = parse_weights(frame[options.weight], options) if options.weight else None
    groups = pd.factorize(check_no_missing(frame[options.groups]))[0] if options.groups else None
    times = parse_times(frame[options.time], options) if options.time else None
    X = pd.DataFrame(
        {name: parse_feature(frame[name], options) for name in frame if name not in roles}
    )

    print(f"{len(y):,} rows, {y.mean():.2%} positive.")
    for name in frame:
        print(f"  {name}: {roles.get(name) or describe_column(X[name])}")
    if n_unnamed:
        print(f"  Columns without a name, such as a saved index: {n_unnamed} dropped")
    # Use integer column names: the boosters reject characters such as brackets and commas.
    return Table(X.set_axis(range(X.shape[1]), axis=1), y, weights, groups, times)
