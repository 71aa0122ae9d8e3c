"""Feature selection: filters that score each column, and sequential search."""
