"""A real one-node Kubernetes cluster for tests, with no Docker and no image registry."""

from tests.e2e.cluster.api import ApiError
from tests.e2e.cluster.cluster import Cluster, private_cluster
from tests.e2e.cluster.process import Process
from tests.e2e.cluster.programs import programs_of, require
from tests.e2e.cluster.waiting import wait_for

__all__ = [
    "ApiError",
    "Cluster",
    "Process",
    "private_cluster",
    "programs_of",
    "require",
    "wait_for",
]
