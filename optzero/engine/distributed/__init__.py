"""Training in several processes, with parameters sharded over the ranks or copied on each."""

from optzero.engine.distributed.ranks import Ranks
from optzero.engine.distributed.sharding import Sharding, is_sharded, local, sharding_of, unsharded

__all__ = ["Ranks", "Sharding", "is_sharded", "local", "sharding_of", "unsharded"]
