"""Bounds on a config, far above real use, so that a runaway one is refused at once."""

FILE_BYTES = 1_000_000
DEPTH = 100  # Lists and mappings inside each other.
VALUES = 20_000  # Counted after aliases and interpolations are expanded.
TEXT = 10_000  # Characters that interpolation may put in one value.
NODES = 1_000  # Counted after labels are expanded.
CHAIN_DEPTH = 20  # Chains inside each other.

TOO_DEEP = f"nested more than {DEPTH} levels deep, which is the limit. Does it contain itself?"
TOO_MANY = (
    f"the config has more than {VALUES:,} values, which is the limit. "
    "Each use of an alias or interpolation counts in full."
)
