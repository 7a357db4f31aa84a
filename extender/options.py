"""The extender's options."""

import enum
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from extender.admission.rules.pods import Additions
from extender.leader.leadership import Election
from extender.web.client_auth import client_auth_for
from gpuslice.allocations.moves import MOST_MOVES_A_MINUTE
from gpuslice.autoscaling.pools import Pools
from gpuslice.kube import paths
from gpuslice.objects import names
from gpuslice.objects.labels import is_label_key
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.options import (
    DAY,
    HamiMetrics,
    Logging,
    MetricsConfig,
    OpenMetrics,
    name_option,
    parse_conventions,
    parse_name,
    parse_time,
    seconds_option,
    seconds_or_never_option,
)
from gpuslice.runtime.program import LogLevel
from gpuslice.runtime.serving import parse_address
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.scheduling.state.cluster_state import Rules


class DefaultPolicy(enum.StrEnum):
    BINPACK = "binpack"
    SPREAD = "spread"
    PACKED = "packed"


class Order(enum.StrEnum):
    FAIR = "fair"
    OLDEST = "oldest"


def _lease_path(text: str) -> str:
    if not text:
        return ""
    namespace, slash, name = text.partition("/")
    if not slash:
        raise typer.BadParameter(
            f"{text!r} is not NAMESPACE/NAME, such as kube-system/kube-scheduler"
        )
    return paths.lease(parse_name(namespace), parse_name(name))


def _time_or_never(text: str) -> float:
    return 0 if re.fullmatch(r"\s*0+[smhd]?\s*", str(text)) else parse_time(text)


def _taint_key(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9.-]+/)?[A-Za-z0-9][A-Za-z0-9._-]*", text.strip()):
        raise typer.BadParameter(f"{text!r} is not a taint's key, such as nvidia.com/gpu")
    return text.strip()


def _label_keys(text: str) -> tuple[str, ...]:
    keys = tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    for key in keys:
        if not is_label_key(key):
            message = f"{key[:80]!r} is not a label's key, such as {names.TOPOLOGY[0]}"
            raise typer.BadParameter(message, param_hint="--topology")
    return keys


def _pools(path: Path | None, manages_whole_gpus: bool) -> FollowedFile[Pools] | None:
    if not path:
        return None
    try:
        if not manages_whole_gpus:
            raise Failure("it needs --manage-whole-gpu-pods, or such pods would get no GPU")
        return FollowedFile.of(path, Pools)
    except Failure as error:
        raise typer.BadParameter(str(error), param_hint="--autoscaling-config") from None


@dataclass
class Options:
    """Allocates GPU shares for kube-scheduler, and admits GPU pods."""

    kubeconfig: Annotated[
        Path | None,
        typer.Option(help="The credentials. Default: the pod's service account.", dir_okay=False),
    ] = None
    policy: Annotated[
        DefaultPolicy,
        typer.Option(case_sensitive=False, help="The policy for pods that name none."),
    ] = DefaultPolicy.PACKED
    manage_whole_gpu_pods: Annotated[
        bool | None,
        typer.Option(
            help="Take all pods with only nvidia.com/gpu or amd.com/gpu, or none. By default, take "
            "those that no vendor's plugin could serve. To take none, also edit the webhook's "
            "match condition, as deploy/base/webhook.yaml says."
        ),
    ] = None
    tickets: Annotated[
        bool,
        typer.Option(
            help="Give tickets to pods with no controller. The scheduler needs a second profile,"
            " whose name is --scheduler-name with -tickets added."
        ),
    ] = False
    scheduler_name: Annotated[
        str,
        name_option(
            help="The profile that GPU pods are sent to. Change the webhook's match condition too."
        ),
    ] = names.SCHEDULER
    runtime_class: Annotated[
        str | None, name_option(help="A RuntimeClass for GPU pods that name none.")
    ] = None
    tolerate: Annotated[
        list[str] | None,
        typer.Option(
            parser=_taint_key,
            metavar="KEY",
            help="A NoSchedule taint that GPU pods tolerate. Can be repeated.",
        ),
    ] = None
    namespace: Annotated[
        str, name_option(help="The namespace of gpuslice's Lease, Secret and Service.")
    ] = "gpuslice-system"
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="The address for the scheduler's calls: /filter, /prioritize, /preempt and "
            "/bind. Any other than loopback needs TLS.",
        ),
    ] = "127.0.0.1:8888"
    tls_cert: Annotated[
        Path | None, typer.Option(help="The certificate for --listen, in PEM. It is read once.")
    ] = None
    tls_key: Annotated[Path | None, typer.Option(help="The key of that certificate.")] = None
    client_ca: Annotated[
        Path | None, typer.Option(help="The authority that signs the scheduler's certificate.")
    ] = None
    client_name: Annotated[
        str,
        typer.Option(
            help="The common name that the scheduler's certificate must have, since a cluster's "
            "authority also signs for every kubelet."
        ),
    ] = "system:kube-scheduler"
    own_user_only: Annotated[
        bool, typer.Option(help="Without TLS, answer only this user and root on --listen.")
    ] = False
    scheduler_lease: Annotated[
        str,
        typer.Option(
            parser=_lease_path,
            metavar="NAMESPACE/NAME",
            help="Place pods only while the kube-scheduler on this host holds that Lease.",
        ),
    ] = ""
    preemption: Annotated[
        bool, typer.Option(help="Evict pods for a priority, a guarantee or a fair share.")
    ] = True
    page: Annotated[bool, typer.Option(help="Serve the web page beside the metrics.")] = True
    hami_metrics: HamiMetrics = False
    metrics_config: MetricsConfig = None
    open_metrics: OpenMetrics = False
    metrics_listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="The address for /metrics, /healthz, /readyz and the web page, which reads "
            "/fleet, /overview, /usage, /teams and /queue.",
        ),
    ] = ":9400"
    webhook_listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="The address for the API server's calls, over TLS: /admit, /admit-last, /evict,"
            " /guard, /guard-queued, /pass and /uninstall.",
        ),
    ] = ":8443"
    webhook_host: Annotated[
        list[str] | None,
        typer.Option(
            parser=parse_name,
            metavar="HOST",
            help="A name on the webhook's certificate. Can be repeated. Default: "
            "gpuslice-webhook.NAMESPACE.svc.",
        ),
    ] = None
    certificate_seconds: Annotated[
        float, seconds_option(help="The lifetime of the webhook's certificate.")
    ] = 365 * DAY
    linger_seconds: Annotated[
        float | None, seconds_option(help="How long the webhook outlasts SIGTERM.")
    ] = None
    hold_seconds: Annotated[
        float,
        seconds_option(
            help="How long a chosen GPU is kept for a pod until the scheduler binds it."
        ),
    ] = Rules.hold_seconds
    log_level: Logging = LogLevel.INFO
    reserve_after_seconds: Annotated[
        float,
        seconds_or_never_option(
            help="How long a pod is pending before GPUs are reserved for it. 0: never."
        ),
    ] = Rules.reserve_after_seconds
    direct_bind: Annotated[
        bool,
        typer.Option(
            help="With a long queue, bind its next pod without the scheduler's call. Turn it off"
            " if the scheduler's profile has plugins of its own."
        ),
    ] = True
    nominate_from_nodes: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="In a cluster of at least this many nodes, nominate nodes for the pods that"
            " arrive faster than the scheduler takes them. 0: never, which suits a profile with"
            " scores of its own.",
        ),
    ] = Rules.nominates_from_nodes
    sidecar_containers: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...",
            help="Containers that never get the share by default. * matches any text.",
        ),
    ] = None
    take_over_schedulers: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...",
            help="Schedulers whose GPU pods come to gpuslice. * matches any text.",
        ),
    ] = None
    resource_aliases: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=RESOURCE,...", help="Such as nvidia.com/vgpu=nvidia.com/gpu."),
    ] = None
    time_slicing: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RESOURCE=REPLICAS,...",
            help="Make a count mean a part of a GPU, such as nvidia.com/gpu=4 for a quarter.",
        ),
    ] = None
    autoscaling_config: Annotated[
        Path | None,
        typer.Option(
            help="A YAML file of the node pools that an autoscaler can grow.", dir_okay=False
        ),
    ] = None
    moves_per_minute: Annotated[
        int,
        typer.Option(
            min=0,
            max=MOST_MOVES_A_MINUTE,
            metavar="N",
            help="How many pods may be moved in a minute. 0: none.",
        ),
    ] = Rules.moves_per_minute
    order: Annotated[
        Order, typer.Option(case_sensitive=False, help="Who gets free room within a priority.")
    ] = Order.FAIR
    usage_half_life: Annotated[
        float,
        typer.Option(
            parser=_time_or_never,
            metavar="TIME",
            help="The time after which past use counts half. 0: it does not count.",
        ),
    ] = "7d"  # type: ignore[assignment]
    min_run_seconds: Annotated[
        float,
        seconds_or_never_option(
            help="How long a pod runs before it may be evicted for another team's fair share."
        ),
    ] = Rules.min_run_seconds
    reclaim_past_budgets_after_seconds: Annotated[
        float,
        seconds_or_never_option(
            help="How long a borrower's disruption budget delays a reclaim. 0: for ever."
        ),
    ] = Rules.reclaim_past_budgets_after_seconds

    topology: Annotated[
        str,
        typer.Option(
            metavar="LABEL,...", help="The node labels that gangs keep close by, the widest first."
        ),
    ] = ",".join(names.TOPOLOGY)

    def __post_init__(self) -> None:
        """Checks and combines them, so that a bad one is refused before anything starts."""
        self.verbs_address = parse_address("--listen", self.listen)
        status = self.status_address = parse_address("--metrics-listen", self.metrics_listen)
        self.webhook_address = parse_address("--webhook-listen", self.webhook_listen)
        host = socket.gethostname()
        in_a_pod = f"{self.namespace}/pods/{os.environ.get('POD_NAME', host)}:{status.port}"
        address = f"http://{status}" if status.host == "127.0.0.1" else in_a_pod
        self.election = Election(self.namespace, host, self.scheduler_lease, address)
        self.rules = Rules(
            self.policy.value,
            bool(self.manage_whole_gpu_pods),
            self.hold_seconds,
            self.preemption,
            self.reserve_after_seconds,
            self.direct_bind,
            self.scheduler_name,
            self.moves_per_minute,
            is_fair=self.order is Order.FAIR,
            half_life_seconds=self.usage_half_life,
            min_run_seconds=self.min_run_seconds,
            reclaim_past_budgets_after_seconds=self.reclaim_past_budgets_after_seconds,
            topology=_label_keys(self.topology),
            nominates_from_nodes=self.nominate_from_nodes,
        )
        files = self.tls_cert, self.tls_key, self.client_ca
        self.client_auth = client_auth_for(
            self.verbs_address, files, self.client_name, self.own_user_only
        )
        taints = tuple(dict.fromkeys(self.tolerate or ()))
        self.additions = Additions(self.runtime_class or "", taints)
        self.conventions = parse_conventions(
            sidecars=self.sidecar_containers or (),
            schedulers=self.take_over_schedulers or (),
            aliases=self.resource_aliases or (),
            time_slicing=self.time_slicing or (),
        )._replace(scheduler=self.scheduler_name)
        sliced = sorted(self.conventions.time_slices.keys() & names.COUNT_LIMITS)
        if sliced and self.manage_whole_gpu_pods is False:
            message = f"--no-manage-whole-gpu-pods leaves {sliced[0]} to the vendor's plugin"
            raise typer.BadParameter(message, param_hint="--time-slicing")
        self.pools = _pools(self.autoscaling_config, bool(self.manage_whole_gpu_pods))
