"""Type aliases for user input. Their values are evaluated by type checkers only."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    import pyarrow.dataset
    import torch
    from scipy import sparse


class SupportsShape(Protocol):
    """A table, a series, or a sparse, device or Dask array."""

    @property
    def shape(self) -> tuple[int, ...]: ...


type ArrayLike = npt.ArrayLike | SupportsShape  # such as y or sample_weight
type MatrixLike = npt.ArrayLike | SupportsShape  # such as X: (n_samples, n_features)

type Tensor = torch.Tensor
type SparseArray = sparse.sparray | sparse.spmatrix
type PandasFrame = pd.DataFrame
type PandasSeries = pd.Series
type PandasIndex = pd.Index
type PandasDtype = pd.api.extensions.ExtensionDtype
type PolarsFrame = pl.DataFrame
type PolarsSeries = pl.Series
type ArrowTable = pa.Table | pa.RecordBatch
type ArrowArray = pa.Array | pa.ChunkedArray
type ArrowDtype = pa.DataType
type ArrowDataset = pyarrow.dataset.Dataset
type Table = PandasFrame | PolarsFrame | ArrowTable
type Column = PandasSeries | PolarsSeries | ArrowArray | np.ndarray
