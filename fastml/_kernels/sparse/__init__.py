"""Kernels on the stored entries of sparse matrices.

`entries` is the three arrays of the CSR format: row pointers (int64), column indices (uint32) and
values (float64). Entries are *canonical* if the column indices of each row strictly increase.
Additional dense columns, such as y, are passed as the C-contiguous float64 `dense_columns`.
`weights` is empty for unweighted rows.
"""
