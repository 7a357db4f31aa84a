"""Credentials that end while a command runs."""

import asyncio
import base64
import json
import os
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from kubernetes_asyncio.config import incluster_config

from gpuslice.kube import relay
from gpuslice.kube.client import ApiError, connect, connect_as_user
from gpuslice.runtime.errors import Failure
from tests.client.conftest import ACCOUNTS
from tests.running import run
from tests.waiting import eventually

VERSION = "client.authentication.k8s.io/v1"
SCRIPT = """#!/bin/sh
echo "$KUBERNETES_EXEC_INFO" >> "$FOLDER/runs"
echo $$ > "$FOLDER/pid"
while [ -e "$FOLDER/hold" ]; do sleep 0.02; done
cat "$FOLDER/$1"
"""
LONG_AGO = "2020-01-01T00:00:00Z"


class Plugin:
    def __init__(self, folder):
        self.folder = folder
        (folder / "plugin").write_text(SCRIPT)
        (folder / "plugin").chmod(0o755)

    def user(self, **more):
        env = [{"name": "FOLDER", "value": str(self.folder)}]
        usual = {"apiVersion": VERSION, "command": "./plugin", "args": ["output"], "env": env}
        return {"exec": usual | {"interactiveMode": "Never"} | more}

    def gives(self, **status):
        output = {"apiVersion": VERSION, "kind": "ExecCredential", "status": status}
        (self.folder / "output").write_text(json.dumps(output))

    @property
    def runs(self):
        return (self.folder / "runs").read_text().splitlines()


@pytest.fixture
def plugin(tmp_path):
    return Plugin(tmp_path)


async def who(api):
    review = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
    user = json.loads(await api.call("POST", review, {}))["status"]["userInfo"]
    return user["username"].rpartition(":")[2]


async def test_a_revoked_token_is_replaced_once_for_calls_watches_and_relayed_calls(
    cluster, kubeconfig, plugin, token_of
):
    first, second = await token_of("revoked"), await token_of("successor")
    binding = {
        "metadata": {"name": "successor"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "successor", "namespace": "default"}],
    }
    await cluster.api.call(
        "POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding
    )
    plugin.gives(token=first)
    async with (
        connect_as_user(kubeconfig(plugin.user()), None) as (api, _),
        connect(kubeconfig({"token": first})) as witness,
    ):
        assert [await who(api), await who(api), len(plugin.runs)] == ["revoked", "revoked", 1]
        await cluster.api.call("DELETE", f"{ACCOUNTS}/revoked")

        async def is_refused():
            try:
                await who(witness)
            except ApiError as error:
                return error.status == 401

        # The API server remembers a good token for ten seconds.
        await eventually(is_refused)
        plugin.gives(token=second)
        watch = api.lines(ACCOUNTS, {"watch": "true", "resourceVersion": "0"}, silence=60)
        event, relayed, *callers = await asyncio.gather(
            anext(watch),
            relay.fetch(api, "default/services/absent:80", "/"),
            *(who(api) for _ in range(20)),
            return_exceptions=True,
        )
        await watch.aclose()
    assert json.loads(event)["type"] == "ADDED"
    assert (relayed.status, "absent" in str(relayed)) == (404, True)
    assert (callers, len(plugin.runs)) == (["successor"] * 20, 2)


async def test_an_expired_token_is_replaced_before_it_is_sent(kubeconfig, plugin, token_of):
    plugin.gives(token=await token_of("expired"), expirationTimestamp=LONG_AGO)
    async with connect_as_user(kubeconfig(plugin.user()), None) as (api, _):
        later = (datetime.now(UTC) + timedelta(minutes=4)).isoformat()
        plugin.gives(token=await token_of("fresh"), expirationTimestamp=later)
        assert await asyncio.gather(*(who(api) for _ in range(20))) == ["fresh"] * 20
        assert (await who(api), len(plugin.runs)) == ("fresh", 2)


async def test_a_client_certificate_is_replaced(kubeconfig, plugin, authority):
    def pair(name, **dates):
        issued = authority.issue_cert("client.example", common_name=name, **dates)
        return {
            "clientCertificateData": issued.cert_chain_pems[0].bytes().decode(),
            "clientKeyData": issued.private_key_pem.bytes().decode(),
        }

    plugin.gives(**pair("first"), expirationTimestamp=LONG_AGO)
    async with connect_as_user(kubeconfig(plugin.user()), None) as (api, _):
        assert await who(api) == "first"
        plugin.gives(**pair("second"))
        assert await who(api) == "second"

    plugin.gives(**pair("lapsed", not_after=datetime.fromisoformat(LONG_AGO)))
    async with connect_as_user(kubeconfig(plugin.user()), None) as (api, _):
        plugin.gives(**pair("renewed"))
        assert await who(api) == "renewed"


@pytest.mark.parametrize("place", ["kubeconfig", "pod"])
async def test_a_token_file_is_read_again(
    cluster, kubeconfig, token_of, tmp_path, monkeypatch, place
):
    (file := tmp_path / "token").write_text("lapsed\n")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(file))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(cluster.plane.certificate))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", cluster.plane.api_url.rpartition(":")[2])
    async with connect(None if place == "pod" else kubeconfig({"tokenFile": "token"})) as api:
        file.unlink()
        with pytest.raises(ApiError, match="Unauthorized"):
            await who(api)
        file.write_text(await token_of(place) + "\n")
        assert await who(api) == place


async def test_a_plugin_that_fails_later_is_named_and_tried_again(kubeconfig, plugin, token_of):
    plugin.gives(token="refused")
    async with connect_as_user(kubeconfig(plugin.user()), None) as (api, _):
        with pytest.raises(ApiError, match="Unauthorized"):
            await who(api)
        assert len(plugin.runs) == 2
        (plugin.folder / "output").unlink()
        with pytest.raises(ApiError, match="plugin failed: it ended with status 1") as raised:
            await who(api)
        assert raised.value.status == 401
        plugin.gives(token=await token_of("recovered"))
        assert await who(api) == "recovered"


async def test_a_login_outlasts_a_caller_but_not_the_command(kubeconfig, plugin, token_of):
    plugin.gives(token=await token_of("slow"), expirationTimestamp=LONG_AGO)
    hold = plugin.folder / "hold"

    async def give_up_on_a_login(api):
        hold.touch()
        (plugin.folder / "pid").write_text("")
        caller = asyncio.ensure_future(who(api))
        pid = await eventually((plugin.folder / "pid").read_text)
        caller.cancel()
        await asyncio.wait([caller])
        return int(pid)

    async with connect_as_user(kubeconfig(plugin.user()), None) as (api, _):
        await give_up_on_a_login(api)
        hold.unlink()
        assert (await who(api), len(plugin.runs)) == ("slow", 2)
        pid = await give_up_on_a_login(api)
        os.kill(pid, 0)
    await eventually(lambda: not Path(f"/proc/{pid}").exists())


async def test_a_command_shows_what_its_plugin_prints(kubeconfig, plugin):
    command = sys.executable, "-P", "-m", "gpuslice_cli", "nodes"
    errors = await run(*command, f"--kubeconfig={kubeconfig(plugin.user())}", status=1)
    of_plugin, own = errors.splitlines()
    assert of_plugin.startswith("cat: ")
    assert own.endswith("plugin failed: it ended with status 1")


async def test_a_plugin_is_told_of_the_cluster(cluster, kubeconfig, plugin):
    plugin.gives(token="any")
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    file = kubeconfig(plugin.user(provideClusterInfo=True), extensions=extensions)
    async with connect_as_user(file, None):
        (request,) = map(json.loads, plugin.runs)
    authority = base64.b64encode(cluster.plane.certificate.read_bytes()).decode()
    about = {"server": cluster.plane.api_url, "certificate-authority-data": authority}
    spec = {"interactive": False, "cluster": about | {"config": {"audience": "a"}}}
    assert request == {"apiVersion": VERSION, "kind": "ExecCredential", "spec": spec}


@pytest.mark.parametrize(
    ("settings", "status", "cause"),
    [
        ({"command": "./absent", "installHint": "Install it."}, {}, "No such file.*Install it."),
        ({}, {}, "neither a token nor a certificate"),
        ({}, {"clientCertificateData": "x"}, "a certificate with no key"),
        ({"args": ["plugin"]}, {}, "JSON is malformed"),
        ({"args": "output"}, {}, "args"),
    ],
)
async def test_a_bad_plugin_is_refused_with_the_cause(kubeconfig, plugin, settings, status, cause):
    plugin.gives(**status)
    with pytest.raises(Failure, match=f"cannot use the kubeconfig.*{cause}"):
        async with connect_as_user(kubeconfig(plugin.user(**settings)), None):
            pass
