"""--require, on modelled hosts: a daemon that lacks its hardware is not ready, and says why."""

import signal
import socket

import pytest

from tests.deploy.helpers import NEEDS_CUDA, get, total
from tests.doubles.hosts import Gpu, efa, roce
from tests.gpu.helpers import contexts
from tests.hardware.lab import by_name, codes, isolated_rails, one_roce
from tests.system.helpers import eventually, pulled, run

UNPLUGGED = {"in_sysfs": False, "node": "missing"}


def launch(lab, host, *flags, **variables):
    """A node that may never be ready."""
    address = f"127.0.0.1:{lab.cluster.reserve_port()}"
    flags = ["--listen=127.0.0.1:0", f"--metrics={address}", *flags]
    daemon = lab.cluster.launch("node", *flags, **host.variables, **variables)
    daemon.metrics = address
    return daemon


def await_complaint(daemon, *phrases):
    """Waits until `rdmactl status` fails with all of the phrases. Returns what it printed."""

    def complaint():
        status, output, _ = run("rdmactl", "status", "--socket", daemon.socket)
        return status == 1 and all(phrase in output for phrase in phrases) and output

    return eventually(complaint)


def plug_in(daemon, host, nic):
    """The daemon is stopped meanwhile, since the kernel shows a device all at once."""
    daemon.process.send_signal(signal.SIGSTOP)
    host.change(nic, in_sysfs=True, node="present")
    daemon.process.send_signal(signal.SIGCONT)


def test_every_report_has_the_cause_and_the_daemon_stays_alive(lab, model, model_file):  # LOUD
    name = str(lab.cluster.folder / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name)
        systemd.settimeout(30)
        variables = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "400000"}
        daemon = launch(lab, lab.host([]), "--require=gpu,rdma", **variables)
        assert systemd.recv(4096).startswith(b"READY=1\nWATCHDOG=1\n")
        eventually(lambda: b"[no-rdma-device] Also, a GPU is required" in systemd.recv(4096))

    code, reason = get(daemon.metrics, "/readyz")
    assert code == 503
    assert "load its driver" in reason
    assert "[gpu-unavailable]" in reason
    await_complaint(daemon, reason.strip())
    assert total(daemon, "ready") == 0
    assert get(daemon.metrics, "/healthz") == (200, "ok\n")

    daemon.ctl("push", "policy", model_file)
    assert pulled(daemon) == model
    assert daemon.log.read_text().count("not ready: RDMA is required") == 1
    assert daemon.log.read_text().count("not ready: a GPU is required") == 1


@pytest.mark.parametrize(
    ("nics", "flags", "cause"),
    [
        (one_roce(1, node="missing"), ["--require=rdma"], "[device-node-missing]"),
        (one_roce(1), ["--require=rdma", "--devices=other"], "[device-excluded]"),
        (
            [roce("mlx5_0", "10.0.0.1"), roce("mlx5_1", "10.1.0.1", up=False)],
            ["--require=rdma", "--exclude-devices=mlx5_0"],
            "mlx5_1:1: the port is down",
        ),
        ([efa("efa_0", native_read=False)], ["--require=rdma"], "[reads-emulated]"),
        ([], ["--transports=verbs,libfabric"], "[no-rdma-device]"),
    ],
    ids=["container", "excluded", "down", "efa", "transports"],
)
def test_the_cause_is_a_ports_own(lab, nics, flags, cause):
    await_complaint(launch(lab, lab.host(nics), *flags), "RDMA is required", cause)


@pytest.mark.parametrize(
    "flags",
    [
        ["--listen=127.0.0.1:0", "--transports=verbs,tcp", "--gpu-memory=8GiB"],
        ["--listen=127.0.0.1:0", "--transports=verbs", "--require=none"],
        ["--transports=verbs"],
    ],
    ids=["fallback", "none", "alone"],
)
def test_hardware_that_is_only_allowed_is_not_required(lab, flags):
    daemon = lab.cluster.alone("node", *flags, **lab.host([]).variables)
    assert daemon.ctl("status")["waiting_for"] == ""


def test_an_efa_port_that_only_a_peer_can_test_is_enough(lab):
    daemon = lab.node("node", [efa("efa_0", loopback=False)], "--require=rdma")
    assert "unproved" in codes(by_name(daemon.ctl("devices"))["efa_0:1"])


def test_readiness_follows_the_link(lab):
    daemon = lab.node("node", one_roce(1), "--require=rdma")
    daemon.host.change("mlx5_0", up=False)
    await_complaint(daemon, "[port-down]")
    daemon.host.change("mlx5_0", up=True)
    daemon.wait_ready()


def test_a_nic_that_appears_later_carries_weights(lab):
    trainer = lab.node("trainer", isolated_rails(1, 1))
    host = lab.host(one_roce(2, **UNPLUGGED))
    reader = launch(lab, host, "--require=rdma", f"--join={trainer.address}")
    await_complaint(reader, "[no-rdma-device]")
    plug_in(reader, host, "mlx5_0")
    reader.wait_ready()
    assert lab.sync(trainer, reader).transports == {"verbs"}
    assert [device["name"] for device in reader.ctl("devices")["devices"]] == ["mlx5_0:1", "tcp"]


def test_an_efa_device_that_appears_later_asks_for_a_restart(lab):
    host = lab.host([efa("efa_0", **UNPLUGGED)])
    daemon = launch(lab, host, "--require=rdma")
    await_complaint(daemon, "[no-rdma-device]")
    plug_in(daemon, host, "efa_0")
    await_complaint(daemon, "efa_0:1", "restart the daemon")
    daemon.restart()


@NEEDS_CUDA
def test_a_gpu_that_appears_later_is_found_and_left_alone(lab):
    host = lab.host([])
    daemon = launch(lab, host, "--require=gpu")
    await_complaint(daemon, "libcuda.so.1", "[gpu-unavailable]")
    host.install_gpu(Gpu())
    daemon.wait_ready()
    daemon.host = host
    assert contexts(daemon) == set()


@NEEDS_CUDA
@pytest.mark.parametrize(
    ("gpu", "variables", "cause"),
    [
        (Gpu(), {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_ERROR_NO_DEVICE"),
        (Gpu(driver=11_080), {}, "the NVIDIA driver is for CUDA 11.8"),
        (Gpu(exclusive=True), {}, "[gpu-exclusive]"),
    ],
    ids=["hidden", "old", "exclusive"],
)
def test_a_gpu_that_cannot_be_used_is_not_enough(lab, gpu, variables, cause):
    await_complaint(launch(lab, lab.host([], gpus=[gpu]), "--require=gpu", **variables), cause)


@NEEDS_CUDA
def test_a_hung_driver_does_not_fail_the_liveness_probe(lab):  # ALONE
    host = lab.host([], gpus=[Gpu(hung=True)])
    daemon = launch(lab, host, "--require=gpu")
    await_complaint(daemon, "waiting for the NVIDIA driver")
    assert get(daemon.metrics, "/healthz")[0] == 200
    host.change_gpu(0, hung=False)
    daemon.wait_ready()


def test_the_doctor_examines_a_host_that_lacks_what_is_required(lab):
    _, report = lab.doctor(lab.host([]), RDMAD_REQUIRE="gpu,rdma")
    assert "no-rdma-device" in codes(by_name(report)["verbs"])


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--require=nic", "'nic' is not gpu, rdma"),
        ("--require=gpu,none", "'gpu,none' is not gpu, rdma"),
        ("--require=gpu --gpu-memory=0", "contradicts --gpu-memory 0"),
        ("--require=rdma --transports=tcp", "contradicts --transports"),
        ("--require=rdma --transports=libfabric --libfabric-provider=tcp", "allows no RDMA"),
        ("--require=rdma --tls-dir=/none --encrypt=all", "contradicts --encrypt all"),
    ],
)
def test_a_requirement_that_can_never_be_met_is_refused(flags, phrase):
    status, _, errors = run("rdmad", *flags.split())
    assert status == 2
    assert phrase in errors
