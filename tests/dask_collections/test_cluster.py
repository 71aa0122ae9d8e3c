"""Fits on a real cluster of worker processes, on loopback."""

import logging
import os
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

from fastml import PCA, FastICA, GradientDescentRegressor, KMeans, Ridge


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),  # it would move X
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # the health check's port
            local_directory=str(tmp_path_factory.mktemp("workers")),
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_workers_transfer_only_summaries(client):
    X = da.random.default_rng(0).normal(size=(400_000, 8), chunks=(20_000, 8)).persist()
    y = X @ np.arange(8.0)

    def count_received_bytes(dask_worker):
        return sum(entry["total"] for entry in dask_worker.transfer_incoming_log)

    assert_allclose(Ridge(0).fit(X, y).coef_, np.arange(8.0), atol=1e-12)
    assert sum(client.run(count_received_bytes).values()) < X.nbytes / 5


def test_fits_and_lazy_results(client, data):
    X, y, _, weights = data
    frame = pd.DataFrame(X, columns=list("abcd"))
    table = dd.from_pandas(frame, 5)
    huber = GradientDescentRegressor(loss="huber", epsilon=1.0)
    expected = huber.fit(frame, y, weights).predict(frame)
    huber.fit(table, y, da.from_array(weights, 99))
    assert_allclose(huber.predict(table).compute(), expected, rtol=1e-9)
    for model in PCA(2), FastICA(2, random_state=0):
        expected = model.set_output(transform="pandas").fit_transform(frame)
        pd.testing.assert_frame_equal(model.fit_transform(table).compute(), expected, atol=1e-7)
    with pytest.raises(ValueError, match="partition 3"):
        PCA().fit(dd.from_pandas(frame.mask(frame == X[400, 0]), 5))


def test_fit_survives_a_terminated_worker(client, data, tmp_path):
    def load_partition(block, directory, block_id):
        """Terminate the worker process on the fourth read of partition 5."""
        if directory and block_id[0] == 5:
            reads = len(os.listdir(directory))
            Path(directory, str(reads)).touch()
            if reads == 3:
                os._exit(1)
        return block

    def fit(directory):
        X = da.from_array(data[0], (60, 4)).map_blocks(
            load_partition, directory, meta=np.empty((0, 0))
        )
        return KMeans(4, init=data[0][:4], max_iter=6).fit(X)

    expected, before = fit(None), set(client.run(os.getpid).values())
    actual = fit(str(tmp_path))
    assert before - set(client.run(os.getpid).values())
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert actual.inertia_ == expected.inertia_
