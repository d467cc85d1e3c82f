"""The processes that share a run under torchrun, and all that passes between them."""

from .groups import seat
from .meetings import Team, is_known_to_all

__all__ = ["Team", "is_known_to_all", "seat"]
