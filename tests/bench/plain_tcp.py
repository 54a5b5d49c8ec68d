"""What TCP alone gets from a link. As a program, this is the sender, until its input ends."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tools.cluster import ROOT

CHUNK_BYTES = 2**20
WARM_UP_SHARE = 4


def send_on_request(connection, chunk):
    with connection:
        while request := connection.recv(8, socket.MSG_WAITALL):
            size_bytes = int.from_bytes(request, "big")
            for sent in range(0, size_bytes, CHUNK_BYTES):
                connection.sendfile(chunk, 0, min(CHUNK_BYTES, size_bytes - sent))


def accept_all(listener, chunk):
    while True:
        connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=send_on_request, args=(connection, chunk), daemon=True).start()


def receive(connection, size_bytes):
    buffer = bytearray(CHUNK_BYTES)
    connection.sendall(size_bytes.to_bytes(8, "big"))
    while size_bytes > 0:
        received = connection.recv_into(buffer)
        assert received > 0, "the sender hung up"
        size_bytes -= received


@contextlib.contextmanager
def sender(launcher, host):
    """Yields its address."""
    command = [*launcher, sys.executable, "-m", __name__, host]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT
    ) as child:
        yield host, int(child.stdout.readline())


def time_transfer(address, size_bytes, streams):
    """From the request to the last byte, on connections that have carried data before."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(streams) as pool:
        ends = [stack.enter_context(socket.create_connection(address)) for _ in range(streams)]
        share = size_bytes // streams
        list(pool.map(receive, ends, [share // WARM_UP_SHARE] * streams))
        began = time.monotonic()
        list(pool.map(receive, ends, [share] * streams))
        return time.monotonic() - began


def main():
    with tempfile.TemporaryFile(buffering=0) as chunk:
        chunk.write(bytes(CHUNK_BYTES))
        listener = socket.create_server((sys.argv[1], 0))
        threading.Thread(target=accept_all, args=(listener, chunk), daemon=True).start()
        print(listener.getsockname()[1], flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
