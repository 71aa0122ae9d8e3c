"""The array libraries of the device tests: each one that is installed and has a device."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest

from fastml._data import input_types
from fastml._matrix.arrays import copy_array_to_host
from fastml._matrix.device import matrix, moments


@dataclass
class Backend:
    name: str
    xp: ModuleType
    device: object

    def copy_array(self, array):
        return self.xp.asarray(np.array(array), device=self.device)

    def read_result(self, array):
        """Return a NumPy copy of `array`, which must be of this library and on this device."""
        assert type(array) is type(self.copy_array([0.0]))
        assert array.device == self.device
        return copy_array_to_host(array)


@pytest.fixture(params=["strict", "torch-cpu", "torch", "cupy"])
def backend(request, monkeypatch):
    name = request.param
    if name == "strict":
        xp = pytest.importorskip("array_api_strict")
        return Backend(name, xp, xp.Device("device1"))  # which forbids conversion to NumPy
    xp = pytest.importorskip(name.removesuffix("-cpu"))
    if name == "torch-cpu":  # checks PyTorch's conventions on a machine without a GPU
        is_on_host = input_types._is_in_host_memory
        monkeypatch.setattr(
            input_types, "_is_in_host_memory", lambda X: is_on_host(X) and not xp.is_tensor(X)
        )
        return Backend(name, xp, xp.device("cpu"))
    if not xp.cuda.is_available():
        pytest.skip("no GPU")
    return Backend(name, xp, xp.device("cuda:0") if name == "torch" else xp.cuda.Device(0))


@pytest.fixture(params=["one block", "many blocks"])
def blocks(request, monkeypatch):
    """Run small data in one block, and on the paths of large data: blocks, groups and panels."""
    if request.param == "many blocks":
        monkeypatch.setattr(matrix, "_MIN_WORKSPACE_BYTES", 25_000)
        monkeypatch.setattr(moments, "MIN_FLOAT32_VALUES", 0)
        monkeypatch.setattr(moments, "_PANEL_COLUMNS", 4)
        monkeypatch.setattr(moments, "_get_group_size", lambda _: 64)


@pytest.fixture(autouse=True)
def ignore_floating_point_warnings():
    with np.errstate(all="ignore"):  # array-api-strict computes with NumPy; a GPU does not warn
        yield
