"""Speaks to a daemon's TCP data port as a reader does."""

import re
import socket
import ssl
import struct

REQUEST_MAGIC = b"\0rdmadv2"
GRANTED, REFUSED = b"\0granted", b"\0refused"


def data_address(daemon):
    (tcp,) = (device for device in daemon.ctl("devices")["devices"] if device["name"] == "tcp")
    host, port = re.search(r"data port ([\d.]+):(\d+)", tcp["detail"]).groups()
    return host, int(port)


def tls_context(trusted, identity=None):
    """Each is a folder of certificates."""
    context = ssl.create_default_context(cafile=trusted / "ca.crt")
    if identity:
        context.load_cert_chain(identity / "tls.crt", identity / "tls.key")
    return context


def connect(address, context=None):
    plain = socket.create_connection(address, timeout=30)
    return context.wrap_socket(plain, server_hostname="rdmad") if context else plain


def ask(connection, address, key, size=64, start=0):
    """Returns the answer and the bytes that it grants, or else whatever came in their place."""
    connection.sendall(REQUEST_MAGIC + struct.pack("<QQQQ", address, key, start, size))
    with connection.makefile("rb") as stream:
        answer = stream.read(len(GRANTED))
        return answer + (stream.read(size) if answer == GRANTED else b"")
