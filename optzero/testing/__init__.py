"""The contract that every node keeps, as checks that users can run on their own nodes."""

from optzero.testing.contract import check_config, check_node

__all__ = ["check_config", "check_node"]
