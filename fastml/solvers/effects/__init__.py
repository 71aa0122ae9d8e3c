"""Least squares on the indicators of several categorical columns with many levels."""

from .levels import LevelGram, LevelSlots
from .rank import compute_rank
from .system import MAX_DENSE_LEVELS, TOLERANCE, EffectSystem

__all__ = [
    "MAX_DENSE_LEVELS",
    "TOLERANCE",
    "EffectSystem",
    "LevelGram",
    "LevelSlots",
    "compute_rank",
]
