"""Runs a kubeconfig's credential plugin.

kubernetes-asyncio's runner hides the plugin's prompts, and leaves it running after a cancellation.
"""

import asyncio
import base64
import contextlib
import math
import os
import ssl
import subprocess
import tempfile
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from gpuslice.kube.credentials import Credential, tls_for
from gpuslice.runtime.errors import Failure

_CLUSTER_KEYS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class _Variable(msgspec.Struct):
    name: str
    value: str


class _Settings(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _Output(msgspec.Struct):
    status: _Status


class ExecPlugin:
    def __init__(
        self, settings: object, folder: Path, cluster: Mapping[str, Any], configuration: Any
    ) -> None:
        """settings and cluster are parts of a kubeconfig in that folder."""
        self._settings = msgspec.convert(settings, _Settings)
        command = self._settings.command
        self._command = str(folder / command) if os.sep in command else command
        self._cluster = cluster
        self._configuration = configuration

    async def credential(self) -> Credential:
        try:
            status = msgspec.json.decode(await self._run(), type=_Output).status
            if not status.token and not status.client_certificate_data:
                raise ValueError("it gave neither a token nor a certificate")
            expiry = status.expiration_timestamp
            return Credential(
                f"Bearer {status.token}" if status.token else "",
                self._tls(status) if status.client_certificate_data else True,
                expiry.timestamp() if expiry else math.inf,
            )
        except (OSError, ValueError, msgspec.DecodeError) as error:
            hint = isinstance(error, FileNotFoundError) and self._settings.install_hint
            cause = f"the credential plugin {self._command} failed: {error}"
            raise Failure(f"{cause}. {hint}" if hint else cause) from None

    async def _run(self) -> bytes:
        settings = self._settings
        is_interactive = settings.interactive_mode != "Never" and os.isatty(0)
        if settings.interactive_mode == "Always" and not is_interactive:
            raise ValueError("it needs a terminal")
        spec: dict[str, object] = {"interactive": is_interactive}
        if settings.provide_cluster_info:
            spec["cluster"] = self._cluster_info()
        request = {"apiVersion": settings.api_version, "kind": "ExecCredential", "spec": spec}
        variables = {each.name: each.value for each in settings.env or ()}
        variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
        process = await asyncio.create_subprocess_exec(
            self._command,
            *settings.args or (),
            env=os.environ | variables,
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        try:
            output, _ = await process.communicate()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            raise
        if process.returncode:
            raise ValueError(f"it ended with status {process.returncode}")
        return output

    def _cluster_info(self) -> dict[str, object]:
        info = {key: self._cluster[key] for key in _CLUSTER_KEYS if key in self._cluster}
        if authority := self._configuration.ssl_ca_cert:
            info["certificate-authority-data"] = base64.b64encode(
                Path(authority).read_bytes()
            ).decode()
        for each in self._cluster.get("extensions") or ():
            if each.get("name") == _CLUSTER_EXTENSION:
                info["config"] = each.get("extension")
        return info

    def _tls(self, status: _Status) -> ssl.SSLContext:
        """A new context also means new connections: the old ones keep the old certificate."""
        if not status.client_key_data:
            raise ValueError("it gave a certificate with no key")
        # The ssl module reads keys only from files.
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(f"{status.client_certificate_data}\n{status.client_key_data}")
            file.flush()
            return tls_for(self._configuration, file.name)
