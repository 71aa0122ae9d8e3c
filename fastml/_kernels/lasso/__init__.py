"""Coordinate descent and active-set steps for L1 penalties."""
