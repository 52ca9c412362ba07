"""Classification of text values that represent numbers, times or missing values."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

TimeKind = Literal["date", "clock", "duration"]

_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_NUMBER_PATTERN = re.compile(r"\s*[-+−]?[$€£]?[.,]?\d[\d.,' \xa0]*([eE][-+]?\d+)?\s*%?\s*")
_MISSING_MARKER_PATTERN = re.compile(
    r"\.*|\?+|[-–—−]+|#?n[/.]?a\.?|nan|<na>|\(?null\)?|\\n|#(value!|div/0!|null!|num!|ref!|name\?)"
)
_POSITIVE_RESULT = re.compile(r"\d?\++|\+/?-|-/\+|±|\(\+\)")
_NEGATIVE_RESULT = re.compile(r"[-–−]+")

_DAY, _MONTH, _YEAR = r"([0-2]?[1-9]|[123]0|31)", r"(0?[1-9]|1[0-2])", r"((1[89]|2[01])\d\d)"
_ANY_YEAR, _NTH_DAY = rf"({_YEAR}|'?\d\d)", rf"{_DAY}(st|nd|rd|th)?"
_MONTH_NAME = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|(nov|dec)(ember)?)"
)
_SEPARATOR, _DELIMITER = r"[-/. _] ?", r"[-/., _]*"
_DATE_FORMATS = (
    rf"{_ANY_YEAR}(?P<ymd>{_SEPARATOR}){_MONTH}(?P=ymd){_DAY}\.?",
    rf"{_DAY}(?P<dmy>{_SEPARATOR}){_MONTH}(?P=dmy){_ANY_YEAR}",
    rf"{_MONTH}(?P<mdy>{_SEPARATOR}){_DAY}(?P=mdy){_ANY_YEAR}",
    rf"{_YEAR}(0[1-9]|1[0-2])[0-3]\d",
    rf"{_YEAR}[-/m]{_MONTH}|{_MONTH}[-/]{_YEAR}",
    rf"{_YEAR}[- ]?(q[1-4]|w\d\d)|q[1-4][- /]?{_YEAR}",
    rf"{_NTH_DAY}( of)?{_DELIMITER}{_MONTH_NAME}({_DELIMITER}{_ANY_YEAR})?",
    rf"{_MONTH_NAME}{_DELIMITER}({_NTH_DAY}|({_NTH_DAY}{_DELIMITER})?{_ANY_YEAR})",
    rf"{_YEAR}{_DELIMITER}{_MONTH_NAME}({_DELIMITER}{_DAY})?",
    rf"{_DAY}{_DELIMITER}(de )?[^\W\d]{{3,12}}( de)?{_DELIMITER}{_YEAR}",  # any language
    rf"{_YEAR}[年년] ?{_MONTH}[月월]( ?{_DAY}[日일])?",
)
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* "
_TIME_PATTERNS: dict[TimeKind, re.Pattern[str]] = {
    "date": re.compile(
        rf"({_WEEKDAY})?({'|'.join(_DATE_FORMATS)})((,? |t|:| at )\d\d?[:.h]?\d\d.*)?"
    ),
    "duration": re.compile(r"(-?\d+ days?,? \+?)?\d+:[0-5]\d:[0-5]\d(\.\d+)?"),
    "clock": re.compile(
        r"([01]?\d|2[0-4])[:h][0-5]\d(:[0-5]\d(z|[-+]\d\d:?\d\d))?"
        r"|(0?\d|1[0-2])([:.][0-5]\d){0,2} ?[ap]\.?m\.?"
    ),
}
_YEAR_RANGE = re.compile(r"(\d{4})[-/](\d\d)")
_MAX_RANGE_YEARS = 10


def normalize_text(value: Any) -> str:
    """Return `value` as text without differences in case, outer spaces or Unicode form."""
    text = str(value)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_INVISIBLE_CHARACTERS)
    return text.strip().casefold()


def is_number_text(text: str) -> bool:
    """Whether `text` is a number in any common notation."""
    return _NUMBER_PATTERN.fullmatch(text) is not None


def find_missing_markers(values: Sequence[Any]) -> list[str]:
    """Return those of a column's distinct `values` that are common markers of a missing value.

    A minus sign beside a plus sign is a test result, "Na" is sodium, and "Nan" is a name.
    """
    markers = [
        value
        for value in values
        if isinstance(value, str)
        and (value == "NaT" or _MISSING_MARKER_PATTERN.fullmatch(normalize_text(value)))
        and value not in ("Na", "Nan")
    ]
    if markers and any(_POSITIVE_RESULT.fullmatch(normalize_text(value)) for value in values):
        return [marker for marker in markers if not _NEGATIVE_RESULT.fullmatch(marker.strip())]
    return markers


def drop_missing_markers(values: Iterable[Any]) -> list[Any]:
    """Return the distinct `values` that `find_missing_markers` does not report."""
    values = list(values)
    markers = set(find_missing_markers(values))
    return [value for value in values if value not in markers]


def find_time_text(values: Iterable[Any]) -> tuple[TimeKind, Any] | None:
    """Return the kind and an example if most of the distinct `values` are dates or times."""
    texts = {normalize_text(value): value for value in drop_missing_markers(values)}
    is_titer = {text[:2] for text in texts if text[:1].isdigit()} == {"1:"}  # 1:10, 1:20, 1:40
    if is_titer or _are_year_ranges(texts):
        return None
    for kind, pattern in _TIME_PATTERNS.items():
        matches = [value for text, value in texts.items() if pattern.fullmatch(text)]
        if 2 * len(matches) > len(texts):
            return kind, matches[0]
    return None


def _are_year_ranges(texts: Iterable[str]) -> bool:
    """Whether values such as ``2010/11`` or ``2001-05`` are seasons or periods, not months."""
    pairs = [(int(m[1]), int(m[2])) for text in texts if (m := _YEAR_RANGE.fullmatch(text))]
    has_distinct_starts = len(dict(pairs)) == len(pairs) > 0
    return has_distinct_starts and all(
        0 < (end - start) % 100 <= _MAX_RANGE_YEARS for start, end in pairs
    )
