"""Which API servers the client trusts: those that kubectl does, and no others."""

import asyncio
import base64
import contextlib
import json
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from nodeplug._lib.kube import credentials
from nodeplug._lib.kube.client import ApiClient
from nodeplug._lib.kube.errors import ApiError


class Certificate:
    """With no key usage or key identifier. It is a CA unless it is for an address."""

    def __init__(self, name, issuer=None, address=None):
        self.name = x509.Name.from_rfc4514_string(f"CN={name}")
        self.key = ec.generate_private_key(ec.SECP256R1())
        issuer, now, day = issuer or self, datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer.name, self.name, self.key.public_key(), x509.random_serial_number()
        )
        builder = builder.not_valid_before(now - day).not_valid_after(now + day)
        extension = (
            x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
            if address
            else x509.BasicConstraints(ca=True, path_length=None)
        )
        signed = builder.add_extension(extension, False).sign(issuer.key, hashes.SHA256())
        self.pem = signed.public_bytes(Encoding.PEM)


@pytest.fixture(autouse=True)
def strict_as_from_python_3_13(monkeypatch):
    usual = ssl.create_default_context

    def strict(*arguments, **keywords):
        context = usual(*arguments, **keywords)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


async def answer(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
        await reader.read()


@pytest.fixture(params=["service account", "kubeconfig"])
def ask(request, tmp_path, monkeypatch):
    def point_at(port):
        if request.param == "service account":
            monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
            monkeypatch.delenv("KUBECONFIG", raising=False)
            monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))
            return
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"}
        config = {
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"tokenFile": "token"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))

    async def ask(served, trusted):
        key = served.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (tmp_path / "server.pem").write_bytes(served.pem + key)
        (tmp_path / "ca.crt").write_bytes(trusted.pem)
        (tmp_path / "token").write_text("token")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(tmp_path / "server.pem")
        async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
            point_at(server.sockets[0].getsockname()[1])
            async with ApiClient.load(timeout=60) as client:
                return await client.text("/readyz")

    return ask


@pytest.mark.parametrize("root", [None, Certificate("root")], ids=["root", "intermediate"])
async def test_a_plain_authority_is_trusted(ask, root):
    authority = Certificate("cluster", root)
    assert await ask(Certificate("api", authority, "127.0.0.1"), authority) == "ok"


async def test_another_authority_or_address_is_refused_with_a_fix(ask):
    authority = Certificate("cluster")
    for served in (
        Certificate("api", Certificate("cluster"), "127.0.0.1"),
        Certificate("api", authority, "192.0.2.1"),
    ):
        with pytest.raises(ApiError, match=r"CERTIFICATE_VERIFY_FAILED.*Fix: check the cluster's"):
            await ask(served, authority)


async def ask_with(tmp_path, tls, cluster, user=None):
    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
        address = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        config = {
            "clusters": [{"name": "a", "cluster": {"server": address, **cluster}}],
            "users": [{"name": "a", "user": user or {}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": user and "a"}}],
            "current-context": "a",
        }
        # As PowerShell's `>` saves it.
        (tmp_path / "config").write_text(json.dumps(config), "utf-16")
        async with ApiClient.load(tmp_path / "config", timeout=60) as client:
            return await client.text("/readyz")


@pytest.mark.parametrize("inline", [False, True], ids=["files", "data"])
async def test_a_client_certificate_is_presented(tmp_path, inline):
    def entry(key, pem):
        if inline:
            return {f"{key}-data": base64.b64encode(pem.bytes()).decode()}
        pem.write_to_path(tmp_path / key)
        return {key: key}

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    ours = authority.issue_cert("client.example")
    cluster = entry("certificate-authority", authority.cert_pem)
    user = entry("client-certificate", ours.cert_chain_pems[0])
    user |= entry("client-key", ours.private_key_pem)
    assert await ask_with(tmp_path, tls, cluster, user) == "ok"
    with pytest.raises(ApiError, match="cannot reach"):
        await ask_with(tmp_path, tls, cluster)


async def test_an_unknown_server_is_trusted_only_if_the_kubeconfig_says_so(tmp_path):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("other.example").configure_cert(tls)
    assert await ask_with(tmp_path, tls, {"insecure-skip-tls-verify": True}) == "ok"
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        await ask_with(tmp_path, tls, {})
