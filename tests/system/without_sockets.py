"""Runs a command as if the kernel lacked a kind of socket: FAMILY PROTOCOL COMMAND..."""

import ctypes
import errno
import os
import struct
import sys

SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, FILTER_MODE = 22, 38, 2
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x0005_0000, 0x7FFF_0000
CALL_AT, FAMILY_AT, PROTOCOL_AT = 0, 16, 32


def launcher(family, protocol):
    return [sys.executable, __file__, str(int(family)), str(int(protocol))]


def main(family, protocol, *command):
    steps = [
        (LOAD, 0, 0, CALL_AT),
        (JUMP_IF_EQUAL, 0, 5, SOCKET_CALL[os.uname().machine]),
        (LOAD, 0, 0, FAMILY_AT),
        (JUMP_IF_EQUAL, 0, 3, int(family)),
        (LOAD, 0, 0, PROTOCOL_AT),
        (JUMP_IF_EQUAL, 0, 1, int(protocol)),
        (RETURN, 0, 0, FAIL | errno.EAFNOSUPPORT),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(FILTER_MODE), program) == 0
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
