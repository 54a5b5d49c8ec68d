"""The ports that tests give to servers cannot be taken by anything else meanwhile."""

import errno
import os
import socket

import pytest


def test_a_daemon_keeps_its_port_while_it_is_down(cluster):
    daemon = cluster.node("node")
    address = daemon.address
    host, port = address.split(":")
    daemon.kill()
    with socket.socket() as other, pytest.raises(OSError, match=os.strerror(errno.EADDRINUSE)):
        other.bind((host, int(port)))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, int(port)))
    daemon.restart()
    assert daemon.address == address
