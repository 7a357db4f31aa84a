"""Where the API server is and who calls it: from a kubeconfig, or from the pod's account."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from kubernetes_asyncio import client, config
from kubernetes_asyncio.config import incluster_config
from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger

from gpuslice.kube.credentials import Source, configured, token_file
from gpuslice.kube.exec_plugin import ExecPlugin
from gpuslice.runtime.errors import Failure

BAD_CONFIG = (
    Failure,
    config.ConfigException,
    msgspec.ValidationError,
    yaml.YAMLError,
    OSError,
    TypeError,
    ValueError,
)
# kubectl runs no plugin for a user who has one of these.
_OWN_CREDENTIALS = ("token", "username", "client-certificate", "client-certificate-data")


class Target(NamedTuple):
    configuration: Any
    source: Source
    namespace: str = "default"


class _Loader(KubeConfigLoader):
    async def load_from_exec_plugin(self) -> bool:
        """The library would run the plugin only once."""
        return False

    def source(self, configuration: Any) -> Source:
        if not self._user or not self._cluster or self.provider:
            return configured(configuration)
        user, folder = self._user.value, Path(self._user.path or "").absolute().parent
        if user.get("tokenFile"):
            return token_file(folder / user["tokenFile"], user.get("token") or "")
        if user.get("exec") and not any(map(user.get, _OWN_CREDENTIALS)):
            return ExecPlugin(user["exec"], folder, self._cluster.value, configuration).credential
        return configured(configuration)


async def from_files(files: str, context: str | None) -> Target:
    """The files are written as in KUBECONFIG. Raises one of BAD_CONFIG."""
    configuration = _configuration()
    loader = _Loader(KubeConfigMerger(files).config, context, config_base_path=None)
    await loader.load_and_set(configuration)
    current: Any = loader.current_context
    namespace = current["context"].get("namespace") or "default"
    return Target(configuration, loader.source(configuration), namespace)


def from_pod() -> Target:
    """Raises one of BAD_CONFIG."""
    configuration = _configuration()
    config.load_incluster_config(configuration)
    return Target(configuration, token_file(Path(incluster_config.SERVICE_TOKEN_FILENAME)))


def _configuration() -> Any:
    configuration = client.Configuration()
    # Python 3.13 would refuse an older cluster's CA for its lack of key identifiers, which kubectl
    # accepts. The chain and the host name are still verified.
    configuration.disable_strict_ssl_verification = True
    return configuration
