"""The command lines and credentials of etcd and the Kubernetes programs."""

import base64
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from gpuslice.runtime.certificates import issue
from gpuslice.runtime.serving import Address
from gpuslice_cli.localcluster.processes import Ports, flags

LOOPBACK = "127.0.0.1"
# One user stands for all simulated agents, so it is tied to no node.
SIMULATION = "gpuslice-simulation"
LIFETIME = timedelta(days=365)

# Not nodelifecycle: simulated nodes send no heartbeats.
_CONTROLLERS = (
    "clusterrole-aggregation,cronjob,daemonset,deployment,disruption,garbagecollector,job,"
    "namespace,podgc,pv-protection,pvc-protection,replicaset,resourcequota,serviceaccount,"
    "statefulset,ttl-after-finished"
)


class ControlPlane:
    def __init__(self, folder: Path, ports: Ports, also_at: Address | None = None) -> None:
        """`also_at` is where pods look for the API server, in a network of the caller's own."""
        self._folder = folder
        self.has_dra = False
        self._etcd = f"https://{LOOPBACK}:{ports.take()}"
        self._etcd_peer = f"https://{LOOPBACK}:{ports.take()}"
        self._api_port, self._scheduler_port = (
            also_at.port if also_at else ports.take(),
            ports.take(),
        )
        self.api_url = f"https://{LOOPBACK}:{self._api_port}"
        self.scheduler_url = f"https://{LOOPBACK}:{self._scheduler_port}"

        hosts = [LOOPBACK, also_at.host] if also_at else [LOOPBACK]
        self._pair = issue(hosts, datetime.now(UTC), LIFETIME)
        self.certificate, self._key = folder / "tls.crt", folder / "tls.key"
        self.certificate.write_bytes(self._pair.certificate)
        self._key.write_bytes(self._pair.key)

        # Every user of the machine reaches loopback, so etcd serves only who holds this key.
        etcd_pair = issue([LOOPBACK], datetime.now(UTC), LIFETIME, for_clients_too=True)
        self._etcd_certificate, self._etcd_key = folder / "etcd.crt", folder / "etcd.key"
        self._etcd_certificate.write_bytes(etcd_pair.certificate)
        self._etcd_key.write_bytes(etcd_pair.key)

        # The stock programs run as the users that Kubernetes has roles for.
        users = {
            "admin": "admin,admin,system:masters",
            "scheduler": "system:kube-scheduler,scheduler",
            "simulation": f"{SIMULATION},simulation",
        }
        tokens = {name: secrets.token_hex(16) for name in users}
        self._tokens = folder / "tokens.csv"
        self._tokens.write_text("".join(f"{tokens[name]},{users[name]}\n" for name in users))
        self.kubeconfig = self.write_kubeconfig("admin", tokens["admin"])
        self.scheduler_kubeconfig = self.write_kubeconfig("scheduler", tokens["scheduler"])
        self.simulation_kubeconfig = self.write_kubeconfig("simulation", tokens["simulation"])

    def write_kubeconfig(self, user: str, token: str) -> Path:
        name = "gpuslice-local"
        authority = base64.b64encode(self._pair.certificate).decode()
        cluster = {"server": self.api_url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": user}}],
        }
        path = self._folder / f"{user}.kubeconfig"
        path.write_bytes(msgspec.yaml.encode(config))
        return path

    def etcd(self) -> list[str]:
        tls = {
            "cert-file": self._etcd_certificate,
            "key-file": self._etcd_key,
            "trusted-ca-file": self._etcd_certificate,
            "client-cert-auth": "true",
        }
        return flags(
            {
                **tls,
                **{f"peer-{name}": value for name, value in tls.items()},
                "data-dir": self._folder / "etcd",
                "listen-client-urls": self._etcd,
                "advertise-client-urls": self._etcd,
                "listen-peer-urls": self._etcd_peer,
                "initial-advertise-peer-urls": self._etcd_peer,
                "initial-cluster": f"default={self._etcd_peer}",
                "unsafe-no-fsync": "true",
            }
        )

    def api_server(self) -> list[str]:
        return self._serving(self._api_port) + flags(
            {
                "etcd-servers": self._etcd,
                "etcd-cafile": self._etcd_certificate,
                "etcd-certfile": self._etcd_certificate,
                "etcd-keyfile": self._etcd_key,
                "advertise-address": LOOPBACK,
                "endpoint-reconciler-type": "none",
                "service-cluster-ip-range": "10.96.0.0/16",
                "token-auth-file": self._tokens,
                "authorization-mode": "RBAC",
                "allow-privileged": "true",
                "service-account-issuer": self.api_url,
                "service-account-key-file": self._key,
                "service-account-signing-key-file": self._key,
                # Pods then need wait for no controller, and nodes lose no taint first.
                "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
            }
        )

    def controller_manager(self) -> list[str]:
        return flags(
            {
                "kubeconfig": self.kubeconfig,
                "controllers": _CONTROLLERS + (",resourceclaim-controller" if self.has_dra else ""),
                "leader-elect": "false",
                "secure-port": 0,
                "kube-api-qps": 500,
                "kube-api-burst": 500,
            }
        )

    def scheduler(self, config: Path) -> list[str]:
        return [*self._serving(self._scheduler_port), f"--config={config}"]

    def _serving(self, port: int) -> list[str]:
        return (["--feature-gates=DRAConsumableCapacity=true"] if self.has_dra else []) + flags(
            {
                "bind-address": LOOPBACK,
                "secure-port": port,
                "tls-cert-file": self.certificate,
                "tls-private-key-file": self._key,
            }
        )
