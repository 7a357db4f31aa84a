"""A cluster whose certificates have no key identifiers, under Python 3.13's strict checks."""

import contextlib
import ipaddress
import json
import ssl
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kubernetes_asyncio.config import incluster_config

from gpuslice.kube.client import ApiError, connect, connect_as_user
from gpuslice.runtime.serving import Address, serve

PEM = serialization.Encoding.PEM


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    usual = ssl.create_default_context

    def strict(*arguments, **options):
        context = usual(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


def certificate(name, key, signer, extension):
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("kubernetes", name))
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - timedelta(days=1))
        .not_valid_after(datetime.now(UTC) + timedelta(days=1))
        .add_extension(extension, critical=True)
        .sign(signer, hashes.SHA256())
        .public_bytes(PEM)
    )


@contextlib.asynccontextmanager
async def api_server(folder, host="127.0.0.1", is_signed_by_the_ca=True):
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority = certificate("kubernetes", ca_key, ca_key, x509.BasicConstraints(True, None))
    (folder / "ca.crt").write_bytes(authority)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
    (folder / "server.pem").write_bytes(
        certificate("kube-apiserver", key, ca_key if is_signed_by_the_ca else key, names)
        + key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem")

    async def version(_):
        return web.json_response({"minor": "29"})

    application = web.Application()
    application.router.add_get("/version", version)
    async with serve(application, Address("127.0.0.1", 0), tls) as address:
        yield address


@pytest.fixture(params=["kubeconfig", "user", "pod"])
def ask(request, tmp_path, monkeypatch):
    """For the version, in each of the ways in which a program connects."""

    async def version(address):
        cluster = {"server": f"https://{address}", "certificate-authority": f"{tmp_path}/ca.crt"}
        settings = {
            "current-context": "old",
            "clusters": [{"name": "old", "cluster": cluster}],
            "users": [{"name": "old", "user": {"token": "any"}}],
            "contexts": [{"name": "old", "context": {"cluster": "old", "user": "old"}}],
        }
        (kubeconfig := tmp_path / "kubeconfig").write_text(json.dumps(settings))
        (tmp_path / "token").write_text("any")
        monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", f"{tmp_path}/token")
        monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", f"{tmp_path}/ca.crt")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", address.host)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(address.port))
        monkeypatch.setenv("no_proxy", address.host)
        if request.param == "user":
            async with connect_as_user(kubeconfig, None) as (api, _):
                return await api.get("/version", dict)
        async with connect(None if request.param == "pod" else kubeconfig) as api:
            return await api.get("/version", dict)

    return version


async def test_a_ca_with_no_key_identifiers_is_accepted(tmp_path, ask):
    async with api_server(tmp_path) as address:
        strict = ssl.create_default_context(cafile=tmp_path / "ca.crt")
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.ClientConnectorCertificateError, match="Key Identifier"):
                await session.get(f"https://{address}/version", ssl=strict)
        assert await ask(address) == {"minor": "29"}


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [({"host": "127.0.0.2"}, "IP address mismatch"), ({"is_signed_by_the_ca": False}, "signature")],
)
async def test_the_host_name_and_the_chain_are_still_verified(tmp_path, ask, flaw, cause):
    async with api_server(tmp_path, **flaw) as address:
        with pytest.raises(ApiError, match=f"certificate verify failed.*{cause}"):
            await ask(address)
