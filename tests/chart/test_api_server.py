"""The rendered chart on a real API server, applied as Argo CD applies it."""

import json

import pytest

from extender.admission.registration import register
from gpuslice.kube import paths
from gpuslice_cli.localcluster import manifests
from tests.chart.bare import bare_cluster
from tests.chart.helm import PRESETS, WITH_OPERATORS
from tests.running import run
from tests.waiting import eventually

OPERATORS_TYPES = (
    ("monitoring.coreos.com", "v1", "ServiceMonitor", "Namespaced"),
    ("monitoring.coreos.com", "v1", "PrometheusRule", "Namespaced"),
    ("nfd.k8s-sigs.io", "v1alpha1", "NodeFeatureRule", "Cluster"),
)


def any_content(group, version, kind, scope):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    async with bare_cluster(tmp_path_factory.mktemp("bare")) as started:
        namespace = manifests.load(manifests.DEPLOY / "base/namespace.yaml")
        await manifests.create(
            started.api, namespace + [any_content(*each) for each in OPERATORS_TYPES]
        )
        for group, version, kind, _ in OPERATORS_TYPES:
            path = f"/apis/{group}/{version}/{kind.lower()}s"
            await eventually(lambda path=path: started.api.find(path, dict))
        yield started


async def sync(cluster, text):
    """Fails on a warning, an unknown field or a conflict. Gives what a sync could change."""
    command = (
        *(cluster.programs / "kubectl", f"--kubeconfig={cluster.kubeconfig}"),
        *(
            f"--cache-dir={cluster.folder}/kubectl",
            "--warnings-as-errors",
            "apply",
            "--server-side",
        ),
        *("--field-manager=argocd", "--validate=strict", "--filename=-", "--output=json"),
    )
    applied = json.loads(await run(*command, stdin=text))["items"]
    return [
        each | {"status": None, "metadata": each["metadata"].get("generation")} for each in applied
    ]


@pytest.mark.parametrize("preset", [None, *PRESETS])
async def test_it_is_accepted_and_a_second_sync_changes_nothing(cluster, helm, preset):
    text = await helm.template(preset, None, *WITH_OPERATORS)
    assert await sync(cluster, text) == await sync(cluster, text)


async def test_on_openshift_only_the_agent_may_use_the_privileged_scc(cluster, helm):
    async def may_use(account, scc):
        """As OpenShift's admission asks."""
        about = {
            "verb": "use",
            "group": "security.openshift.io",
            "resource": "securitycontextconstraints",
            "name": scc,
            "namespace": "gpuslice-system",
        }
        user = f"system:serviceaccount:gpuslice-system:{account}"
        review = {"spec": {"user": user, "resourceAttributes": about}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return json.loads(await cluster.api.call("POST", path, review))["status"]["allowed"]

    await sync(cluster, await helm.template("openshift"))
    await eventually(lambda: may_use("gpuslice-agent", "privileged"))
    assert not await may_use("gpuslice-agent", "anyuid")
    assert not await may_use("gpuslice-extender", "privileged")
    assert not await may_use("default", "privileged")


async def test_nobody_fights_over_the_namespace_selector_or_the_certificate(cluster, helm):
    text = await helm.template("k3s")
    await sync(cluster, text)
    certificate = cluster.plane.certificate.read_bytes()
    secret = paths.named(paths.namespaced("gpuslice-system", "secrets"), "gpuslice-webhook")
    await cluster.api.patch(secret, {"data": {"tls.crt": certificate}})
    await register(cluster.api, certificate)
    platforms = {"key": "control-plane", "operator": "DoesNotExist"}
    field = "/webhooks/0/namespaceSelector/matchExpressions/-"
    await cluster.api.patch(paths.WEBHOOKS, [{"op": "add", "path": field, "value": platforms}])
    agreed = await cluster.api.get(paths.WEBHOOKS, dict)

    await sync(cluster, text)
    await register(cluster.api, certificate)
    assert await cluster.api.get(paths.WEBHOOKS, dict) == agreed
    terms = agreed["webhooks"][0]["namespaceSelector"]["matchExpressions"]
    assert [each["key"] for each in terms] == ["hami.io/webhook", "control-plane"]
    assert (await cluster.api.get(secret, dict))["data"]["tls.crt"]
