"""Pods as the webhook leaves them, and the rules that a test can give them."""

import json

from gpuslice.requests.spare import PRIORITY
from tests.simulation.node_filters import REQUIRED

HOST, ZONE, RACK = "kubernetes.io/hostname", "topology.kubernetes.io/zone", "rack"
GPU_MIB = 16000
SLOT = "gpuslice.io/share"


def pod_template(
    app, *, priority=0, cpu=0, grace=2, rules=(), requests=None, side=0, init=0, **asks
):
    """Other keywords are gpuslice.io/ annotations. side and init are further containers' MiB."""
    asks |= {f"gpumem.{name}": mib for name, mib in (("side", side), ("init", init)) if mib}
    annotations = {f"gpuslice.io/{key.replace('_', '-')}": str(asks[key]) for key in asks}
    requests = (requests or {}) | ({"cpu": str(cpu)} if cpu else {})
    helpers = [_container("side", {SLOT: "1"}) | {"restartPolicy": "Always"}] if side else []
    helpers += [_container("init", {SLOT: "1"})] if init else []
    is_ours, record = True, {}
    if asks.keys() & {"gpus", "gpumem", "gpucores"}:
        requests[SLOT] = "1"
        record = {"container": "app", "slots": [*(part["name"] for part in helpers), "app"]}
    elif "gang" in asks:
        requests["gpuslice.io/steered"] = "0"
    else:
        is_ours = False
    if is_ours:
        annotations["admission.gpuslice.io/record"] = json.dumps(record)
    spec = {
        "containers": [_container("app", requests)],
        "initContainers": helpers,
        "schedulerName": "gpuslice" if is_ours else "default-scheduler",
        "priority": priority,
        "terminationGracePeriodSeconds": grace,
    }
    if "spare" in asks:
        spec |= {"priority": PRIORITY, "preemptionPolicy": "Never"}
    for rule in rules:
        rule(spec)
    about = {"labels": {"app": app}, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": about, "spec": spec}


def _container(name, requests):
    limits = {resource: amount for resource, amount in requests.items() if "/" in resource}
    return {"name": name, "resources": {"limits": limits, "requests": requests}}


def near(app, by):
    return _affinity("podAffinity", app, by)


def apart_from(app, by=HOST):
    return _affinity("podAntiAffinity", app, by)


def spread(app, by):
    constraint = _term(app, by) | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    return lambda spec: spec.update(topologySpreadConstraints=[constraint])


def host_port(port):
    ports = [{"containerPort": port, "hostPort": port, "protocol": "TCP"}]
    return lambda spec: spec["containers"][0].update(ports=ports)


def on_nodes(labels):
    return lambda spec: spec.update(nodeSelector=labels)


def tolerating(key):
    return lambda spec: spec.update(tolerations=[{"key": key, "operator": "Exists"}])


def mounting(claim):
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": claim}}
    return lambda spec: spec.update(volumes=[volume])


def never_preempting(spec):
    spec["preemptionPolicy"] = "Never"


def _term(app, by):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": by}


def _affinity(kind, app, by):
    return lambda spec: spec.setdefault("affinity", {}).update({kind: {REQUIRED: [_term(app, by)]}})
