"""The versioned pickle format, and the migration of states stored by earlier releases."""

from .migration import State
from .versioned import Versioned, publish_class

__all__ = ["State", "Versioned", "publish_class"]
