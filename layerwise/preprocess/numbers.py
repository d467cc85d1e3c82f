"""Reads numbers as people write them: with either decimal mark, thousands marks and a unit."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

PLAIN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE | re.ASCII)

_INFINITY = re.compile(r"[-+]?inf(?:inity)?", re.IGNORECASE | re.ASCII)
_CURRENCY = r"[$€£¥₹₩₽]|[A-Z]{1,2}\$|(?:USD|EUR|GBP|CHF|JPY|INR)"
_WRITTEN = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<currency>{_CURRENCY}) ?(?P<inner_sign>[-+]?))?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]{0,400}[0-9])?\.?)(?P<exponent>[eE][-+]?[0-9]+)?"
    r"(?P<unit> ?(?:[%‰$€£¥₹₩₽]|(?:°|[^\W\d_])[^\W\d_]{0,7}(?:/[^\W\d_]{1,4})?[²³]?))?"
)
_SPELLINGS = str.maketrans("\u2212\u2013\u2019\u202f\u2009", "--'  ")
_SPELLINGS |= {code + 0xFEE0: code for code in range(0x21, 0x3A)}  # Full-width digits and signs.
# Thousands come in groups of three, or in India in groups of two above the first three.
_GROUPS = r"[1-9]\d{0,2}(?:G\d{3})+|[1-9]\d?(?:G\d\d)+G\d{3}"
_BY_DECIMAL = {
    decimal: re.compile(rf"(?:\d*|{_GROUPS.replace('G', marks)})(?:[{decimal}]\d*)?")
    for decimal, marks in ((".", "[,' ]"), (",", "[.' ]"))
}


class Reading(NamedTuple):
    """A text's value if the decimal mark is a point, and if it is a comma. ``None`` means that the
    text does not fit that mark."""

    by_point: float | None
    by_comma: float | None
    unit: str = ""

    @property
    def is_ambiguous(self) -> bool:
        """Whether it fits both marks with different values, as 2.500 does."""
        return None not in self[:2] and self.by_point != self.by_comma

    def value(self, decimal: str | None) -> float | None:
        """Return the value under this mark. Without one, only a text that is clear has a value."""
        if decimal:
            return self.by_point if decimal == "." else self.by_comma
        if self.is_ambiguous:
            return None
        return self.by_comma if self.by_point is None else self.by_point


NO_NUMBER = Reading(None, None)


@lru_cache(maxsize=2**12)
def read(text: str) -> Reading:
    """Return the numbers that a text may spell. Accountants write -5 as (5) or as 5-."""
    if text.isascii() and (text.isdigit() or _INFINITY.fullmatch(text)):
        return Reading(float(text), float(text))
    text = text.translate(_SPELLINGS)
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    text = f"-{text[:-1]}" if text.endswith("-") and text[-2:-1].isdigit() else text
    if not (match := _WRITTEN.fullmatch(text)) or (match["sign"] and match["inner_sign"]):
        return NO_NUMBER
    sign, exponent = match["sign"] or match["inner_sign"] or "", match["exponent"] or ""

    def under(decimal: str) -> float | None:
        if not _BY_DECIMAL[decimal].fullmatch(match["digits"]):
            return None
        digits = re.sub(rf"[^\d{decimal}]", "", match["digits"]).replace(decimal, ".")
        return float(sign + digits + exponent)

    unit = (match["currency"] or "") + (match["unit"] or "").strip()
    return Reading(under("."), under(","), unit)


def shown_decimals(readings: Iterable[Reading]) -> set[str]:
    """Return the decimal marks that these numbers prove, by not fitting the other one."""
    clear = (x for x in readings if (x.by_point is None) != (x.by_comma is None))
    return {"," if reading.by_point is None else "." for reading in clear}
