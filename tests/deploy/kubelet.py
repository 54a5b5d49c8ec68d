"""Stands in for Kubernetes: runs a pod's container as a process on a modelled host."""

import itertools
import re
from dataclasses import dataclass

from tests.deploy.helpers import get
from tests.system.helpers import eventually
from tools.cluster import Daemon, finish, start


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def container_of(workload):
    (container,) = pod_of(workload)["containers"]
    return container


@dataclass
class Pod:
    daemon: Daemon
    address: str
    container: dict

    def probe(self, name):
        """Returns the status and the body, or zero if nothing listens."""
        request = self.container[name]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        try:
            return get(f"{self.address}:{ports[request['port']]}", request["path"])
        except ConnectionRefusedError:
            return 0, ""


class Kubelet:
    """Gives each pod a loopback address and folders of its own."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._secret = cluster.folder / "secret"
        self._services = {}
        self._addresses = (f"127.0.8.{number}" for number in itertools.count(1))
        finish(start("rdmactl", "certs", self._secret, "--json"))

    def start_catalog(self, deployment, service, host):
        assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
        pod = self.start(deployment, "catalog-0", host)
        eventually(lambda: pod.probe("readinessProbe")[0] == 200)
        self._services["{name}.{namespace}.svc".format(**service["metadata"])] = pod.address

    def start(self, workload, name, host):
        """Returns once the pod has passed its startup probe."""
        container = container_of(workload)
        address = next(self._addresses)
        secrets = {volume["name"] for volume in pod_of(workload)["volumes"] if "secret" in volume}
        scratch = self._cluster.folder / name
        replacements = self._services | {
            mount["mountPath"]: self._secret if mount["name"] in secrets else scratch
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

        environment = {key: place(value) for key, value in variables.items()} | host.variables
        socket = environment["RDMAD_SOCKET"]
        arguments = map(place, container["args"])
        daemon = self._cluster.launch(name, "--socket", socket, *arguments, **environment)
        daemon.socket = self._cluster.folder / socket
        pod = Pod(daemon, address, container)
        eventually(lambda: pod.probe("startupProbe")[0] == 200)
        return pod
