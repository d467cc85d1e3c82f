"""Sizes in bytes, as people write them."""


def format_bytes(size: int) -> str:
    if size < 2**10:
        return f"{size} B"
    if size < 10 * 2**20:
        return f"{size / 2**10:,.0f} KiB"
    return f"{size / 2**20:,.0f} MiB"
