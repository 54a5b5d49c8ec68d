"""The chart, and real daemons with the arguments that it renders. No Kubernetes runs."""

import json
import re
import subprocess

import pytest
import yaml

from tests.deploy.helpers import DEPLOY, NEEDS_CUDA, tool
from tests.deploy.kubelet import Kubelet, container_of, pod_of
from tests.doubles.hosts import Gpu, iwarp
from tests.hardware.lab import one_roce, p5
from tests.system.etcd import Etcd
from tests.system.helpers import eventually

CHART = DEPLOY / "helm/rdmad"
PRESETS = sorted(path.stem.removeprefix("values-") for path in CHART.parent.glob("values-*.yaml"))


def no_nics(_node):
    return []


def one_efa(node):
    return p5(node)[:1]


def one_erdma(node):
    return [iwarp("erdma_0", f"10.0.0.{node}")]


# The NICs of the nodes that each preset is for, and the transport that must then carry the weights.
CLUSTERS = {
    "efa": (one_efa, "libfabric"),
    "eks-efa": (one_efa, "libfabric"),
    "erdma": (one_erdma, "verbs"),
    "gke": (no_nics, "tcp"),
    "gpu-operator": (no_nics, "tcp"),
    "gpu-operator-nri": (no_nics, "tcp"),
    "infiniband-roce": (one_roce, "verbs"),
    "no-rdma": (no_nics, "tcp"),
}


@pytest.fixture
def helm():
    return tool("helm", "helm/bin/helm")


@pytest.fixture
def render(helm):
    def by_kind(*flags):
        text = helm("template", "rdmad", CHART, "--namespace=rdmad", "--set=memory=10Gi", *flags)
        return {item["kind"]: item for item in yaml.safe_load_all(text)}

    return by_kind


def values(*presets):
    return [f"--values={CHART.parent}/values-{preset}.yaml" for preset in presets]


def reserve_ports(cluster):
    names = ("control", "metrics", "data")
    return [f"--set=ports.{name}={cluster.reserve_port()}" for name in names]


def sync_between_two_pods(lab, kubelet, daemon_set, nics=no_nics, **facts):
    trainer, reader = (
        kubelet.start(daemon_set, f"node-{node}", lab.host(nics(node), **facts)) for node in (1, 2)
    )
    for pod in (trainer, reader):
        eventually(lambda pod=pod: pod.probe("readinessProbe")[0] == 200)
    assert reader.daemon.socket.stat().st_mode & 0o777 == 0o660
    assert "with TLS" in reader.daemon.log.read_text()
    return lab.sync(trainer.daemon, reader.daemon)


@NEEDS_CUDA
@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_pods_sync_and_are_not_ready_without_their_hardware(helm, render, lab, preset):
    helm("lint", "--strict", CHART, "--set=memory=10Gi", *values(preset))
    objects = render(*values(preset), *reserve_ports(lab.cluster))
    kubelet = Kubelet(lab.cluster)
    kubelet.start_catalog(objects["Deployment"], objects["Service"], lab.host([]))
    nics, transport = CLUSTERS[preset]
    sync = sync_between_two_pods(lab, kubelet, objects["DaemonSet"], nics, gpus=[Gpu()])
    assert sync.transports == {transport}

    bare = kubelet.start(objects["DaemonSet"], "bare", lab.host([]))
    eventually(lambda: "[gpu-unavailable]" in bare.probe("readinessProbe")[1])
    code, reason = bare.probe("readinessProbe")
    assert code == 503
    assert ("RDMA is required" in reason) == (transport != "tcp")
    assert bare.probe("livenessProbe")[0] == 200


def test_with_etcd_there_is_no_catalog_pod(render, lab):
    with Etcd() as etcd:
        objects = render(
            f"--set=etcd.endpoints={{{etcd.members[0].address}}},etcd.prefix=/team/",
            "--set=podMonitor.enabled=true,podMonitor.labels.release=ours",
            "--set=settings.insecure=true,settings.keep=3,gpus.enabled=false,memory=1500M",
            *reserve_ports(lab.cluster),
        )
        assert set(objects) == {"DaemonSet", "PodMonitor"}
        assert objects["PodMonitor"]["metadata"]["labels"] == {"release": "ours"}
        sync_between_two_pods(lab, Kubelet(lab.cluster), objects["DaemonSet"])


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ("memroy=8Gi", "memroy"),
        ("memory=8GB", "memory"),
        ("etcd.endpoints={a:1}", "tlsSecret"),
        ("gpus.driverPath=/opt/nvidia", "needs privileged=true"),
    ],
)
def test_bad_values_are_refused(render, setting, phrase):
    with pytest.raises(AssertionError, match=phrase):
        render("--set", setting)


def test_the_memory_must_be_chosen(helm):
    with pytest.raises(AssertionError, match="choose the memory.*--set memory="):
        helm("template", CHART)


@pytest.mark.parametrize(
    ("flags", "required"),
    [
        ([], "gpu"),
        (["--set=gpus.enabled=false"], "none"),
        (["--set=settings.gpu-memory=0", *values("erdma")], "rdma"),
        (["--set=settings.gpu-memory=0.5GiB"], "gpu"),
        (["--set=rdmaResources.nic=1"], "gpu,rdma"),
        (["--set=settings.transports={libfabric,tcp},settings.libfabric-provider=tcp"], "gpu"),
        (["--set=rdmaResources.nic=1,settings.encrypt=all"], "gpu"),
        ([*values("gke"), "--set=settings.transports={verbs,tcp}"], "gpu,rdma"),
        ([*values("gpu-operator", "infiniband-roce"), "--set=settings.require=none"], "none"),
    ],
)
def test_the_chart_requires_what_it_was_told_to_use(render, flags, required):
    arguments = container_of(render(*flags)["DaemonSet"])["args"]
    assert [word for word in arguments if "--require" in word] == [f"--require={required}"]


def test_settings_keep_their_values(render, tmp_path):
    settings = {"cluster": 20240101, "drain-seconds": 1.5, "transports": ["verbs", "tcp"]}
    (tmp_path / "values.yaml").write_text(yaml.dump({"settings": settings}))
    objects = render("--values", tmp_path / "values.yaml")
    node, catalog = (container_of(objects[kind])["args"] for kind in ("DaemonSet", "Deployment"))
    assert node[-3:] == ["--cluster=20240101", "--drain-seconds=1.5", "--transports=verbs,tcp"]
    assert node[-3] in catalog


def test_the_plain_manifest_is_the_charts(render):
    text = (DEPLOY / "kubernetes/rdmad.yaml").read_text()
    text = text.replace("MEMORY_LIMIT", "10Gi").replace("MEMORY_BUDGET", "9GiB")
    assert {item["kind"]: item for item in yaml.safe_load_all(text)} == render(), "./dev format"


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_reserves_no_gpu_or_nic_and_has_only_the_rights_it_needs(render, preset):
    daemon_set = render(*values(preset))["DaemonSet"]
    pod, container = pod_of(daemon_set), container_of(daemon_set)
    assert not {"nvidia.com/gpu", "vpc.amazonaws.com/efa"} & set(container["resources"]["limits"])
    assert not {"hostPID", "hostIPC"} & set(pod)
    rights = container["securityContext"]
    assert rights["privileged"] == (preset in ("eks-efa", "gke"))
    if rights["privileged"]:
        assert "allowPrivilegeEscalation" not in rights  # Kubernetes refuses the two together.
    else:
        assert rights["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}


def test_the_examples_can_reach_the_daemon(render):
    daemon_set = render()["DaemonSet"]
    group = container_of(daemon_set)["securityContext"]["runAsGroup"]
    folder = pod_of(daemon_set)["volumes"][0]["hostPath"]["path"]
    for example in yaml.safe_load_all((DEPLOY / "kubernetes/example-pods.yaml").read_text()):
        assert example["spec"]["securityContext"]["supplementalGroups"] == [group]
        assert example["spec"]["volumes"][0]["hostPath"]["path"] == folder


def test_the_gpu_operators_presets_ask_for_its_gpus(render):
    both = render(*values("gpu-operator", "infiniband-roce"))["DaemonSet"]
    assert pod_of(both)["runtimeClassName"] == "nvidia"
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container_of(both)["env"]
    nri = render(*values("gpu-operator-nri"))["DaemonSet"]
    annotation = f"nvidia.cdi.k8s.io/container.{container_of(nri)['name']}"
    assert annotation in nri["spec"]["template"]["metadata"]["annotations"]
    assert "runtimeClassName" not in pod_of(nri)


def test_the_efa_plugin_provides_what_its_preset_asks_for(render):
    plugin = yaml.safe_load((DEPLOY / "kubernetes/efa-shared-plugin.yaml").read_text())
    flags = dict(word.split("=", 1) for word in container_of(plugin)["args"])
    name = json.loads(flags["--device"])["name"]
    assert re.fullmatch("[a-z0-9-]+", name), "the plugin takes no other names"
    limits = container_of(render(*values("efa"))["DaemonSet"])["resources"]["limits"]
    assert limits[f"{flags['--domain']}/{name}"] == 1


def test_on_gke_the_pod_waits_for_the_driver(render, tmp_path):
    (waiter,) = pod_of(render(*values("gke"))["DaemonSet"])["initContainers"]
    *earlier, last = files = [tmp_path / path.lstrip("/") for path in waiter["args"]]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
    for file in earlier:
        file.touch()
    with subprocess.Popen([*waiter["command"], *files], stdout=subprocess.PIPE, text=True) as wait:
        said = wait.stdout.readline()
        last.touch()
        assert wait.wait() == 0
    assert said == f"Waiting for the NVIDIA driver: no {last} yet\n"
