"""Parses and formats sizes and times, and makes text safe to print."""

import re
from fractions import Fraction


def format_bytes(size: int) -> str:
    """Return a size as text in B, KiB or MiB."""
    if size < 2**10:
        return f"{size} B"
    if size < 10 * 2**20:
        return f"{size / 2**10:,.0f} KiB"
    return f"{size / 2**20:,.0f} MiB"


def parse_bytes(text: str) -> int | None:
    """Return the bytes in a size such as "4GB" (by 1000s) or "1.5GiB" (by 1024s), or ``None``."""
    match = re.fullmatch(r"\s*(\d{1,30}(?:\.\d{1,30})?)\s*(?:([kmgt])(i?)b|b?)\s*", text.lower())
    if not match:
        return None
    amount, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Fraction(amount) * (1024 if is_binary else 1000) ** power)


def parse_seconds(text: str) -> float | None:
    """Return the seconds in a time such as "90s", "10min" or "1h 30min", or ``None``."""
    units = "s|sec|second|m|min|minute|h|hr|hour|d|day|$"
    part = rf"(\d{{1,30}}(?:\.\d{{1,30}})?)\s*({units})s?(?![a-z])\s*"
    if "ms" in (text := text.strip().lower()) or not re.fullmatch(f"(?:{part}){{1,4}}", text):
        return None
    lengths = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
    return float(sum(float(amount) * lengths[unit[:1]] for amount, unit in re.findall(part, text)))


def printable(text: object) -> str:
    """Escape unprintable characters, so that a name from a file cannot control the terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in str(text))
