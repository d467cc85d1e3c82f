"""Turns dates, in their usual spellings, into seconds since 1970."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError

_MONTH = (
    r"\b(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)\b"
)
# With dots and a short year, the day and month need two digits, or it is a version number.
_YEAR_LAST = re.compile(
    r"(?!\d\.\d+\.\d\d\b|\d+\.\d\.\d\d\b)(\d\d?)([./-])(\d\d?)\2(?:\d\d){1,2}(?: |$)"
)
_OTHERWISE = re.compile(
    rf"\d{{4}}([./-])\d\d?\1\d\d?(?:[ T]|$)|(?:19|20)\d\d(?:[01]\d[0-3]\d(?:T|$)|-[01]\d$)"
    rf"|(?:[a-z]+,? )?(?:\d\d?\w{{0,2}}[ ./-]+{_MONTH}[ .,/-]+\d\d|{_MONTH}[ .,/-]+\d.*\d\d\d)",
    re.IGNORECASE,
)


_SHORT_YEAR = re.compile(r"((\d\d?)[a-z]{0,2}[ ./-]+\w+[ .,/-]+)(\d\d)(?= |$)")
_OF_EITHER_CENTURY = range(36, 70)


def looks_like_date(text: str) -> bool:
    return len(text) < 64 and bool(_YEAR_LAST.match(text) or _OTHERWISE.match(text))


def seconds(times: Any) -> NDArray[np.float64]:
    """Return the seconds of a pandas column of times or durations, with NaN for gaps."""
    import pandas as pd

    if times.dtype.kind != "m":
        times = pd.to_datetime(times, utc=True) - pd.Timestamp("1970", tz="UTC")
    return np.asarray(times / pd.Timedelta(seconds=1), np.float64)


def is_day_first(where: str, texts: Sequence[str], usual: bool | None) -> bool | None:
    """Return whether the day comes before the month. If no date shows it, return ``usual``."""
    _require_clear_years(where, texts, is_order_known=usual is not None)
    pairs = {text: (int(x[1]), int(x[3])) for text in texts if (x := _YEAR_LAST.match(text))}
    shown = {first > 12: text for text, (first, second) in pairs.items() if max(first, second) > 12}
    unclear = next((text for text, (first, second) in pairs.items() if first != second), None)
    if len(shown) > 1:
        problem = f"has dates with the day first ({shown[True]!r}) and last ({shown[False]!r})"
    elif shown or usual is not None or unclear is None:
        return next(iter(shown), usual)
    else:
        problem = f"has dates such as {unclear!r}, and none shows whether the day or month is first"
    raise DataError(f"{where} {problem}. Write them as 2024-12-31, or convert them beforehand.")


def _require_clear_years(where: str, texts: Sequence[str], is_order_known: bool) -> None:
    short = [match for text in texts if (match := _SHORT_YEAR.match(text))]
    firsts, lasts = ({int(match[part]) for match in short} for part in (2, 3))
    if unclear := next((x[0] for x in short if int(x[3]) in _OF_EITHER_CENTURY), None):
        problem = f"{unclear!r}, whose century is unclear"
    elif not is_order_known and len(firsts) < len(lasts) and max(lasts) <= 31:
        problem = f"{short[0][0]!r}, in which the year may be first or last"
    else:
        return
    raise DataError(f"{where} has dates such as {problem}. Write them as 2024-12-31.")


def _with_century(text: str) -> str:
    if not (match := _SHORT_YEAR.match(text)):
        return text
    century = "20" if int(match[3]) < _OF_EITHER_CENTURY[0] else "19"
    return match[1] + century + text[match.start(3) :]


def parse(texts: Sequence[str], day_first: bool | None) -> NDArray[np.float64]:
    """Return the seconds of each date, and NaN for any other text."""
    import pandas as pd

    result = np.full(len(texts), np.nan)
    for pattern in _OTHERWISE, _YEAR_LAST:
        places = [i for i, text in enumerate(texts) if len(text) < 64 and pattern.match(text)]
        some = pd.Series([_with_century(texts[i]) for i in places], dtype=object)
        order = bool(day_first) and pattern is _YEAR_LAST
        times = pd.to_datetime(some, format="mixed", dayfirst=order, utc=True, errors="coerce")
        result[places] = seconds(times)
    return result
