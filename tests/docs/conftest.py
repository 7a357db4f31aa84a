import os

import pytest

from tests.docs.reader import started
from tests.waiting import eventually

_RAY_CLUSTERS = {
    "metadata": {"name": "rayclusters.ray.io"},
    "spec": {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"kind": "RayCluster", "plural": "rayclusters"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@pytest.fixture(scope="package")
async def demo(tmp_path_factory):
    """The demo in one terminal, and the environment that its lines give a second one."""
    cache = {"KUBECACHEDIR": os.fspath(tmp_path_factory.mktemp("kubectl"))}
    async with started(["demo"], ["KUBECONFIG", "PATH"], environment=cache) as demo:
        types = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        await demo.api.call("POST", types, _RAY_CLUSTERS)
        await eventually(lambda: demo.api.find("/apis/ray.io/v1/rayclusters", dict))
        yield demo
