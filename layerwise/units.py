"""Sizes in bytes as people write them, and names as they can read them."""

import re
from fractions import Fraction


def format_bytes(size: int) -> str:
    if size < 2**10:
        return f"{size} B"
    if size < 10 * 2**20:
        return f"{size / 2**10:,.0f} KiB"
    return f"{size / 2**20:,.0f} MiB"


def parse_bytes(text: str) -> int | None:
    """``"4GB"`` counts in thousands and ``"1.5GiB"`` in 1024s. ``None`` if it is neither."""
    match = re.fullmatch(r"\s*(\d{1,30}(?:\.\d{1,30})?)\s*(?:([kmgt])(i?)b|b?)\s*", text.lower())
    if not match:
        return None
    amount, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Fraction(amount) * (1024 if is_binary else 1000) ** power)


def printable(text: object) -> str:
    """Names come from files too, and must not steer the terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in str(text))
