"""`DeviceMatrix`: an array on a GPU, which is read there through the array API."""

from .matrix import DeviceMatrix

__all__ = ["DeviceMatrix"]
