"""The chart, and real daemons with the arguments that it renders. No Kubernetes runs."""

import contextlib
import itertools
import re

import pytest
import yaml

from tests.deploy.helpers import DEPLOY, get, tool
from tests.system.etcd import Etcd
from tests.system.helpers import eventually, pulled
from tools.cluster import finish, start

CHART = DEPLOY / "helm/rdmad"
VALUES = [CHART / "values.yaml", *sorted(CHART.parent.glob("values-*.yaml"))]


@pytest.fixture
def helm():
    return tool("helm", "helm/bin/helm")


@pytest.fixture
def render(helm):
    def by_kind(*flags):
        text = helm("template", "rdmad", CHART, "--namespace=rdmad", *flags)
        return {item["kind"]: item for item in yaml.safe_load_all(text)}

    return by_kind


class Kubelet:
    """Starts a pod's container as a process, with a loopback address and folders of its own."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.secret = cluster.folder / "secret"
        self.hosts = {}
        self._addresses = (f"127.0.8.{number}" for number in itertools.count(1))
        finish(start("rdmactl", "certs", self.secret, "--json"))

    def start(self, workload, name):
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        address = next(self._addresses)
        secrets = {volume["name"] for volume in pod["volumes"] if "secret" in volume}
        scratch = self.cluster.folder / name
        replacements = self.hosts | {
            mount["mountPath"]: self.secret if mount["name"] in secrets else scratch
            for mount in container["volumeMounts"]
        }
        fields = {"spec.nodeName": name, "metadata.name": name, "status.podIP": address}
        variables = {
            item["name"]: item.get("value") or fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
            for item in container["env"]
        }

        def place(text):
            for old, new in replacements.items():
                text = text.replace(old, str(new))
            return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)

        path = place(variables["RDMAD_SOCKET"])
        daemon = self.cluster.launch(name, "--socket", path, *map(place, container["args"]))
        daemon.socket = self.cluster.folder / path

        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            request = container[probe]["httpGet"]
            target = (f"{address}:{ports[request['port']]}", request["path"])
            eventually(lambda target=target: succeeds(*target))
        return daemon, address


def succeeds(address, path):
    with contextlib.suppress(ConnectionRefusedError):
        return get(address, path)[0] == 200
    return False


def reserve_ports(cluster):
    names = ("control", "metrics", "data")
    return [f"--set=ports.{name}={cluster.reserve_port()}" for name in names]


def sync_between_two_pods(kubelet, daemon_set, model, model_file):
    trainer, reader = (kubelet.start(daemon_set, name)[0] for name in ("node-a", "node-b"))
    trainer.ctl("push", "policy", model_file)
    assert pulled(reader) == model
    assert reader.socket.stat().st_mode & 0o777 == 0o660
    assert "with TLS" in reader.log.read_text()


@pytest.mark.parametrize("values", VALUES, ids=lambda path: path.stem)
def test_each_values_file_lints_and_its_pods_sync(helm, render, cluster, model, model_file, values):
    helm("lint", "--strict", CHART, "--values", values)
    objects = render("--values", values, *reserve_ports(cluster))
    kubelet = Kubelet(cluster)
    service = objects["Service"]
    labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert service["spec"]["selector"] == labels
    host = "{name}.{namespace}.svc".format(**service["metadata"])
    kubelet.hosts[host] = kubelet.start(objects["Deployment"], "catalog-0")[1]
    sync_between_two_pods(kubelet, objects["DaemonSet"], model, model_file)


def test_with_etcd_there_is_no_catalog_pod(render, cluster, model, model_file):
    with Etcd() as etcd:
        objects = render(
            f"--set=etcd.endpoints={{{etcd.members[0].address}}},etcd.prefix=/team/",
            "--set=podMonitor.enabled=true,podMonitor.labels.release=ours",
            "--set=settings.insecure=true,settings.keep=3,gpus.enabled=false,memory=1500M",
            *reserve_ports(cluster),
        )
        assert set(objects) == {"DaemonSet", "PodMonitor"}
        assert objects["PodMonitor"]["metadata"]["labels"] == {"release": "ours"}
        sync_between_two_pods(Kubelet(cluster), objects["DaemonSet"], model, model_file)


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [("memroy=8Gi", "memroy"), ("memory=8GB", "memory"), ("etcd.endpoints={a:1}", "tlsSecret")],
)
def test_bad_values_are_refused(render, setting, phrase):
    with pytest.raises(AssertionError, match=phrase):
        render("--set", setting)


def test_settings_keep_their_values(render, tmp_path):
    settings = {"cluster": 20240101, "drain-seconds": 1.5, "transports": ["verbs", "tcp"]}
    (tmp_path / "values.yaml").write_text(yaml.dump({"settings": settings}))
    objects = render("--values", tmp_path / "values.yaml")
    node, catalog = (
        objects[kind]["spec"]["template"]["spec"]["containers"][0]["args"]
        for kind in ("DaemonSet", "Deployment")
    )
    assert node[-3:] == ["--cluster=20240101", "--drain-seconds=1.5", "--transports=verbs,tcp"]
    assert node[-3] in catalog


def test_the_plain_manifest_is_the_charts(render):
    text = (DEPLOY / "kubernetes/rdmad.yaml").read_text()
    assert {item["kind"]: item for item in yaml.safe_load_all(text)} == render(), "./dev format"


def test_the_daemon_set_has_few_rights_and_the_examples_can_reach_it(render):
    pod = render()["DaemonSet"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    rights = container["securityContext"]
    assert not any([rights["privileged"], pod.get("hostPID"), pod.get("hostIPC")])
    assert rights["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    for example in yaml.safe_load_all((DEPLOY / "kubernetes/example-pods.yaml").read_text()):
        spec = example["spec"]
        assert spec["securityContext"]["supplementalGroups"] == [rights["runAsGroup"]]
        assert spec["volumes"][0]["hostPath"]["path"] == pod["volumes"][0]["hostPath"]["path"]
