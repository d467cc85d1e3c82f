"""Turns dates and times of day, in their usual spellings, into seconds."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError

DAY = 86400
YEAR = 365.2425 * DAY

_MAX_LENGTH = 100
_MONTH = (
    r"\b(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)\b"
)
# With dots and a short year, the day and month need two digits, or it is a version number.
_YEAR_LAST = re.compile(
    r"(?!\d\.\d+\.\d\d\b|\d+\.\d\.\d\d\b)(\d\d?)([./-])(\d\d?)\2(?:\d\d){1,2}(?:,? |$)"
)
_OTHERWISE = re.compile(
    rf"\d{{4}}([./-])\d\d?\1\d\d?(?:[ T]|$)|(?:19|20)\d\d(?:[01]\d[0-3]\d(?:T|$)|-[01]\d$)"
    r"|99991231$|(?:0?[1-9]|1[0-2])/(?:19|20)\d\d$"
    rf"|(?:[a-z]+,? )?(?:\d\d?\w{{0,2}}[ ./-]+{_MONTH}[ .,/-]+\d\d|{_MONTH}[ .,/-]+\d.*\d\d\d)",
    re.IGNORECASE,
)
_SHORT_YEAR = re.compile(r"((\d\d?)[a-z]{0,2}[ ./-]+\w+[ .,/-]+)(\d\d)(?= |$)")
_OF_EITHER_CENTURY = range(36, 70)
_TIME = re.compile(
    r"(?:(\d{1,6}) days?,? )?(\d{1,3})(?::([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m))"
    r"(?: ?([ap])\.?m\.?)?",
    re.IGNORECASE | re.ASCII,
)
_OFFSET = re.compile(r" ?\b(?:GMT|UTC) ?([-+])(\d\d?):?(\d\d)?\b(?: \(.*\))?")
_NAMED_ZONE = re.compile(
    r":\d\d(?:\.\d+)?(?: ?[AaPp][Mm])? (?![AP]M\b|UTC\b|GMT\b|Z\b)([A-Z][\w/]+)"
)

# Databases write these for "no end" or "unknown". Older pandas cannot parse the first two kinds.
_NO_END = re.compile(r"^(?:2[3-9]|[3-9]\d)\d\d[-/.]|^99991231$|^\d\d?[-/.]\d\d?[-/.]9999\b")
_NO_START = re.compile(r"^000[01][-/.]0[01][-/.]0[01]\b|^0?[01][-/.]0?[01][-/.]000[01]\b")
_LAST, _FIRST = (float(np.datetime64(x, "s").astype(int)) for x in ("9999-12-31", "0001-01-01"))
_STAND_INS = np.array(["1753-01-01", "1899-12-30", "1900-01-01", "2099-12-31"], "M8[s]").astype(int)


def looks_like_date(text: str) -> bool:
    return len(text) < _MAX_LENGTH and bool(_YEAR_LAST.match(text) or _OTHERWISE.match(text))


def is_stand_in(times: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return whether each time is a mark such as 9999-12-31, and not a real date."""
    return (times > 290 * YEAR) | (times < _FIRST + YEAR) | np.isin(times, _STAND_INS)


def seconds(times: Any) -> NDArray[np.float64]:
    """Return a pandas column of times as seconds since 1970, or one of durations as seconds."""
    import pandas as pd

    # NumPy does the arithmetic, since pandas 2 would overflow in nanoseconds.
    if times.dtype.kind == "m":
        spans = np.asarray(pd.to_timedelta(times))
    else:
        moments = pd.DatetimeIndex(pd.to_datetime(np.asarray(times) if _is_naive(times) else times))
        spans = np.asarray(moments.tz_convert(None) if moments.tz else moments) - np.datetime64(
            0, "s"
        )
    return np.asarray(spans / np.timedelta64(1, "s"), np.float64)


def _is_naive(times: Any) -> bool:
    return isinstance(times.dtype, np.dtype)


def time_of_day(text: str) -> float | None:
    """Return the seconds in a time such as 08:15 or 8:15 PM, or in a duration such as 36:00:00."""
    if not (match := _TIME.fullmatch(text)):
        return None
    days, hours, minutes, rest = (float((x or "0").replace(",", ".")) for x in match.groups()[:4])
    if match[5]:
        if not 1 <= hours <= 12:
            return None
        hours = hours % 12 + (12 if match[5] in "pP" else 0)
    return days * DAY + hours * 3600 + minutes * 60 + rest


def is_day_first(where: str, texts: Sequence[str], saved: bool | None) -> bool | None:
    """Return whether the day comes before the month, or ``None`` if that does not matter.

    An order that training has ``saved`` is final, and a date that does not fit it is refused.
    """
    _require_clear_years(where, texts, is_order_known=saved is not None)
    pairs = {text: (int(x[1]), int(x[3])) for text in texts if (x := _YEAR_LAST.match(text))}
    shown = {first > 12: text for text, (first, second) in pairs.items() if max(first, second) > 12}
    unclear = next((text for text, (first, second) in pairs.items() if first != second), None)
    if saved is not None and (not saved) in shown:
        first = "day" if saved else "month"
        problem = f"has the date {shown[not saved]!r}, but its dates have had the {first} first"
    elif len(shown) > 1:
        problem = f"has dates with the day first ({shown[True]!r}) and last ({shown[False]!r})"
    elif shown or saved is not None or unclear is None:
        return next(iter(shown), saved)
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


def _for_pandas(where: str, text: str) -> str:
    """Return the date with its century, and with its zone in the one form that pandas reads right.

    pandas takes "GMT+2" for two hours behind UTC, as POSIX does, and nobody else.
    """
    text = _OFFSET.sub(lambda x: f" {x[1]}{int(x[2]):02}{x[3] or '00'}", text)
    if zone := _NAMED_ZONE.search(text):
        raise DataError(
            f"{where} has the time zone {zone[1][:40]!r} in {text!r}, and such a name can stand "
            "for several offsets. Write the offset, as in +02:00, or leave the zone out."
        )
    if not (match := _SHORT_YEAR.match(text)):
        return text
    century = "20" if int(match[3]) < _OF_EITHER_CENTURY[0] else "19"
    return match[1] + century + text[match.start(3) :]


def parse(where: str, texts: Sequence[str], day_first: bool | None) -> NDArray[np.float64]:
    """Return the seconds of each date, and NaN for any other text."""
    import pandas as pd

    result = np.full(len(texts), np.nan)
    for pattern in _OTHERWISE, _YEAR_LAST:
        places = [i for i, x in enumerate(texts) if len(x) < _MAX_LENGTH and pattern.match(x)]
        some = pd.Series([_for_pandas(where, texts[i]) for i in places], dtype=object)
        order = bool(day_first) and pattern is _YEAR_LAST
        times = pd.to_datetime(some, format="mixed", dayfirst=order, utc=True, errors="coerce")
        result[places] = seconds(times)
    for place, text in enumerate(texts):
        if _NO_START.match(text):
            result[place] = _FIRST
        elif np.isnan(result[place]) and _NO_END.match(text):
            result[place] = _LAST
    return result
