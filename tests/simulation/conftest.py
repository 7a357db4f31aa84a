import logging

import pytest

from tests.simulation.cluster import simulated_cluster
from tests.simulation.single_pods import SinglePods


@pytest.fixture
def cluster(caplog):
    """A test that fails shows all that happened in it."""
    with simulated_cluster() as cluster:
        caplog.set_level(logging.INFO, "tests.simulation")
        yield cluster


@pytest.fixture
def pods(cluster):
    return SinglePods(cluster)
