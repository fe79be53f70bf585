"""Bounds on a config, far above real use, so that a runaway one is refused at once."""

FILE_BYTES = 1_000_000
DEPTH = 100  # Lists and mappings inside each other.
VALUES = 20_000  # Counted after aliases and interpolations are expanded.
TEXT = 10_000  # Characters in an override, or in an interpolated value.
NODES = 1_000  # Counted after labels are expanded.
CHAIN_DEPTH = 20  # Chains inside each other.


def excess(values: int, depth: int) -> str:
    """Which limit so many values, or such a depth of nesting, is over. Empty if neither is."""
    if depth > DEPTH:
        return f"nested more than {DEPTH} levels deep, which is the limit. Does it contain itself?"
    if values > VALUES:
        return (
            f"the config has more than {VALUES:,} values, which is the limit. "
            "Each use of an alias or interpolation counts in full."
        )
    return ""


def excess_text(text: str) -> str:
    """Which limit an override or an interpolation is over, or nothing. Brackets slow its parser."""
    if len(text) > TEXT or sum(map(text.count, "[{(")) > DEPTH:
        return f"is over the limit of {TEXT:,} characters or {DEPTH} brackets in one value."
    return ""
