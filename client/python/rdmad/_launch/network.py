"""The TLS connections between supervisors."""

import asyncio
import hashlib
import ipaddress
import socket
import ssl
from pathlib import Path

from rdmad._launch.node import CERTIFICATE, KEY

_NAME_IN_CERTIFICATE = "rdmad"

# A node that has vanished is given up after 60 + 6 * 10 seconds, so that nobody waits for ever.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPCNT: 6, socket.TCP_KEEPINTVL: 10}


def host_of(address: str) -> str:
    """The host of HOST, HOST:PORT or [IPV6]:PORT."""
    if address.startswith("["):
        return address[1:].partition("]")[0]
    return address.partition(":")[0] if address.count(":") == 1 else address


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listening_host(leader_host: str) -> str:
    """A job whose nodes meet on loopback is on one machine, and opens no port to the network."""
    if leader_host == "localhost":
        return "127.0.0.1"
    try:
        return leader_host if ipaddress.ip_address(leader_host).is_loopback else "0.0.0.0"
    except ValueError:
        return "0.0.0.0"


def listen(host: str) -> socket.socket:
    """On any free port. As for the daemon, either wildcard means both IPv4 and IPv6."""
    if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def server_context(folder: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_cert_chain(folder / CERTIFICATE, folder / KEY)
    return context


async def connect(
    host: str, port: int, ca: str
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Fails unless the other end has a certificate from `ca`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=ca)
    return await asyncio.open_connection(
        host, port, ssl=context, server_hostname=_NAME_IN_CERTIFICATE
    )


def keep_alive(writer: asyncio.StreamWriter) -> None:
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
