"""The gRPC ports, as a stranger's client finds them through reflection."""

import contextlib
import os
import random
import socket
import struct

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.system.helpers import eventually, pulled


class Service:
    def __init__(self, channel, schema, name):
        self.pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(schema))
        self.descriptor = self.pool.FindServiceByName(name)
        self.channel = channel

    def message(self, type_name, **fields):
        return message_factory.GetMessageClass(self.pool.FindMessageTypeByName(type_name))(**fields)

    def send(self, method_name, request, timeout=10):
        method = self.descriptor.methods_by_name[method_name]
        call = self.channel.unary_unary(f"/{self.descriptor.full_name}/{method_name}")
        response = self.message(method.output_type.full_name)
        response.ParseFromString(call(request.SerializeToString(), timeout=timeout))
        return response

    def __call__(self, method_name, **fields):
        return self.send(method_name, self.message(f"rdmad.v1.{method_name}Request", **fields))


def open_channel(target):
    return grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)])


@contextlib.contextmanager
def session_with(daemon):
    """Yields the API, a session's ID and its descriptor socket."""
    with (
        open_channel(f"unix:{daemon.socket}") as channel,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as descriptors,
    ):
        descriptors.connect(f"{daemon.socket}.fd")
        (session,) = struct.unpack("<xQ", descriptors.recv(64))
        yield Service(channel, channel, "rdmad.v1.Daemon"), session, descriptors


def upload(api, session, shape, offset, extent, dtype="U8"):
    shard = {
        "tensor": {"name": "w", "dtype": dtype, "shape": shape},
        "box": {"offset": offset, "extent": extent},
    }
    layout = api.message("rdmad.v1.Layout", shards=[shard]).SerializeToString()
    return api("Upload", session=session, chunk=layout, last=True).document


def begin_push(api, session, layout):
    return api(
        "BeginPush",
        session=session,
        name={"model": "raw"},
        layout=layout,
        world_size=1,
        timeout_seconds=10,
    )


def test_health_and_reflection(daemon):
    with session_with(daemon) as (api, _, _):
        assert "rdmad.v1.Daemon" in ProtoReflectionDescriptorDatabase(api.channel).get_services()
        for service in ("", "rdmad.v1.Daemon"):
            health = health_pb2_grpc.HealthStub(api.channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert health.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health_pb2_grpc.HealthStub(api.channel).Check(
                health_pb2.HealthCheckRequest(service="another")
            )
        assert api("GetStatus").node == "solo"


@pytest.mark.parametrize(
    ("shard", "phrase"),
    [
        (([8], [6], [4]), "out of range"),
        (([8], [2**63 - 1], [2]), "out of range"),
        (([8], [0, 0], [8]), "out of range"),
        (([2**40, 2**40], [0, 0], [1, 1]), "overflows"),
        (([8], [0], [8], "F128"), "unknown dtype"),
    ],
)
def test_the_daemon_checks_layouts_itself(daemon, shard, phrase):  # ALONE
    with session_with(daemon) as (api, session, _), pytest.raises(grpc.RpcError, match=phrase):
        begin_push(api, session, upload(api, session, *shard))


def test_only_an_open_push_can_be_mapped_for_writing_and_none_can_be_resized(daemon):  # FROZEN
    with session_with(daemon) as (api, session, descriptors):
        loan = begin_push(api, session, upload(api, session, [8], [0], [8]))

        def descriptor(writable):
            request = api.message("rdmad.v1.MapRequest", segment=loan.segment, writable=writable)
            descriptors.send(request.SerializeToString())
            return next(iter(socket.recv_fds(descriptors, 4096, 1)[1]), None)

        with os.fdopen(descriptor(writable=True), "wb", buffering=0) as segment:
            segment.write(b"weights!")
            with pytest.raises(PermissionError):
                segment.truncate(0)
        api("EndPush", session=session, push=loan.push)
        assert api("WaitCommit", session=session, push=loan.push, wait_seconds=10).committed

        assert descriptor(writable=True) is None
        with (
            os.fdopen(descriptor(writable=False), "wb", buffering=0) as segment,
            pytest.raises(OSError, match="Bad file"),
        ):
            segment.write(b"tampered")
    assert pulled(daemon, name="raw")["w"].data == b"weights!"


def test_another_release_is_refused_by_name(cluster):
    node = cluster.node("current")
    ours = node.ctl("status")["release"]
    with session_with(node) as (api, _, _), open_channel(node.address) as channel:
        peer = Service(channel, api.channel, "rdmad.wire.Peer")

        def call(protocol, **body):
            fields = {"release": "9.9.9", "cluster": "default", "from": {"node": "other"}, **body}
            request = peer.message("rdmad.wire.Request", protocol=protocol, **fields)
            return peer.send("Call", request)

        assert call(5, hello={}).ports.node == "current"
        for protocol in (0, 1, 4, 6, 900):
            with pytest.raises(grpc.RpcError) as refusal:
                call(protocol, hello={})
            assert f"'current' runs release '{ours}' (protocol 5)" in refusal.value.details()
            assert f"'other' runs release '9.9.9' (protocol {protocol})" in refusal.value.details()
        with pytest.raises(grpc.RpcError, match=f"'{ours}', which does not know .* '9.9.9'"):
            call(5, to={"node": "current"})


def scramble(message, dice, known):
    """Fills a message with edge values, and with true ones so that it gets past the first check."""
    numbers = [0, 1, 2, 3, 2**31 - 1, -1, 2**40, 2**63 - 1, -(2**63), 2**64 - 1]
    for field in message.DESCRIPTOR.fields:
        for _ in range(dice.randrange(4) if field.is_repeated else int(dice.random() < 0.9)):
            if field.message_type:
                child = getattr(message, field.name)
                scramble(child.add() if field.is_repeated else child, dice, known)
                continue
            choices = {
                FieldDescriptor.TYPE_STRING: ["", "tcp", "fuzz", "../x", "\n", "é" * 3000],
                FieldDescriptor.TYPE_BYTES: [b"", b"tcp", dice.randbytes(16), dice.randbytes(28)],
                FieldDescriptor.TYPE_DOUBLE: [0.01, 0, -1, float("nan"), float("inf")],
                FieldDescriptor.TYPE_BOOL: [False, False, True],
            }.get(field.type, numbers)
            value = dice.choice(
                known[field.name] if field.name in known and dice.random() < 0.9 else choices
            )
            with contextlib.suppress(ValueError, TypeError):  # It does not fit that field.
                if field.is_repeated:
                    getattr(message, field.name).append(value)
                else:
                    setattr(message, field.name, value)


def test_well_formed_nonsense_harms_nothing(pair, model, model_file):  # ALONE
    host, holder = pair
    holder.ctl("push", "policy", model_file)
    dice = random.Random(0)
    with session_with(holder) as (api, session, _), open_channel(holder.address) as channel:
        peer = Service(channel, api.channel, "rdmad.wire.Peer")
        layout = upload(api, session, [3, 3], [0, 0], [3, 3])
        part = begin_push(api, session, layout).push
        api("EndPush", session=session, push=part)
        known = {
            **{"session": [session], "layout": [layout], "document": [layout], "metadata": [b""]},
            **{"name_space": [""], "model": ["fuzz"], "run": [""], "keep": [0]},
            **{"subscription": range(1, 99), "stage": range(1, 99)},
            **{
                "rank": [0, 1],
                "world_size": [1, 2],
                "size": [1, 2],
                "group": ["", "g"],
                "timeout_seconds": [0.01],
                "wait_seconds": [0],
            },
            **{"protocol": [5]},
            **{"cluster": ["default"], "node": ["fuzzer"], "stream": [1, 2]},
            **{"port": ["tcp"], "opening": [0, 0, 0, 1]},
            **{
                "parts": [part],
                "part": [part, 0, 0],
                "shard": [0],
                "offset": [0, 1],
                "extent": [1, 2],
            },
        }
        answered = 0
        for _ in range(3000):
            service = dice.choice([api, peer])
            method = dice.choice(list(service.descriptor.methods))
            request = service.message(method.input_type.full_name)
            scramble(request, dice, known)
            if service is peer:  # Keep a random body, not always the last.
                body = dice.choice(request.DESCRIPTOR.oneofs[0].fields).name
                getattr(request, body).SetInParent()
                scramble(getattr(request, body), dice, known)
                if dice.random() < 0.9:
                    request.to.node, request.to.incarnation = holder.name, 0
            with contextlib.suppress(grpc.RpcError):
                service.send(method.name, request, timeout=0.2)
                answered += 1
        assert answered > 500

    assert pulled(host) == model
    assert not any(actor["restarts"] for actor in holder.ctl("status")["actors"])
    eventually(lambda: holder.ctl("status")["leases"] == [])
