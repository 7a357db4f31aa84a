"""Another tool's mutating webhook, which the API server calls before ours or after it."""

import contextlib
import json
import ssl

import msgspec
from aiohttp import web

from gpuslice.kube import paths
from gpuslice.runtime.serving import Address, serve
from tests.builders import manifest
from tests.waiting import eventually

CONFIGURATIONS = paths.WEBHOOKS.rpartition("/")[0]
NAMES = {"before": "aaa-injector", "after": "zzz-injector"}
ORDERS = tuple(NAMES)


def mutated(pod, order, *patch):
    """The pod, marked so that the webhook at that place applies this JSON patch to it once."""
    about = pod["metadata"]
    labels = (about.get("labels") or {}) | {f"example.com/{order}": "true"}
    annotations = about["annotations"] | {f"example.com/{order}": json.dumps(patch)}
    return pod | {"metadata": about | {"labels": labels, "annotations": annotations}}


def add(path, value):
    return {"op": "add", "path": path, "value": value}


def first(container):
    return add("/spec/containers/0", container)


def last(container):
    return add("/spec/containers/-", container)


def annotate(key, value):
    return add(f"/metadata/annotations/{key.replace('/', '~1')}", str(value))


async def _review(request):
    call, order = (await request.json())["request"], request.match_info["order"]
    response = {"uid": call["uid"], "allowed": True}
    if text := call["object"]["metadata"]["annotations"].get(f"example.com/{order}"):
        patch = msgspec.json.encode([*json.loads(text), annotate(f"example.com/{order}", "")])
        response |= {"patchType": "JSONPatch", "patch": patch}
    reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return web.Response(body=msgspec.json.encode(reply), content_type="application/json")


@contextlib.asynccontextmanager
async def other_webhooks(cluster):
    app, address = web.Application(), Address("127.0.0.1", cluster.ports.take())
    app.add_routes([web.post("/{order}", _review)])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(cluster.plane.certificate, cluster.folder / "tls.key")
    async with serve(app, address, tls), contextlib.AsyncExitStack() as stack:
        for order, name in NAMES.items():
            rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
            webhook = {
                "name": f"{order}.example.com",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "reinvocationPolicy": "IfNeeded",
                "objectSelector": {"matchLabels": {f"example.com/{order}": "true"}},
                "rules": [rule | {"operations": ["CREATE"]}],
                "clientConfig": {
                    "url": f"https://{address.host}:{address.port}/{order}",
                    "caBundle": cluster.plane.certificate.read_bytes(),
                },
            }
            content = {"metadata": {"name": name}, "webhooks": [webhook]}
            await cluster.api.call("POST", CONFIGURATIONS, content)
            stack.push_async_callback(cluster.api.call, "DELETE", f"{CONFIGURATIONS}/{name}")

            async def is_called(order=order):
                probe = mutated(manifest(), order, annotate("called", "yes"))
                pods, query = paths.namespaced("default", "pods"), {"dryRun": "All"}
                return b'"called":"yes"' in await cluster.api.call("POST", pods, probe, query=query)

            await eventually(is_called)
        yield
