"""`optzero/keep`: a preset in the place of an app's own optimizer, at that optimizer's rate."""

from optzero.hosts.keep.replaced import Replaced
from optzero.hosts.keep.translation import kept, translated

__all__ = ["Replaced", "kept", "translated"]
