"""Where tests/support/backends.py finds `take_card`."""

from fsdpc._check.cards import take_card

__all__ = ["take_card"]
