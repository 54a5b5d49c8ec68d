"""For tests that run with both catalogs."""

import signal


class BuiltIn:
    """A daemon that only hosts the catalog, with the controls of an `Etcd`."""

    def __init__(self, cluster):
        self.host = cluster.node("catalog")
        self.url = self.host.address
        self.kill = self.host.kill
        self.restart = self.wipe = self.host.restart

    def stop(self):
        self.host.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.host.process.send_signal(signal.SIGCONT)


def join(cluster, url, *names, flags=(), **variables):
    """Starts nodes side by side, and waits for them all."""
    common = ["--listen=127.0.0.1:0", "--transports=tcp", "--join", url, *flags]
    nodes = [cluster.launch(name, *common, **variables) for name in names]
    for node in nodes:
        node.wait_ready()
    return nodes


def versions(daemon):
    return [entry["version"] for entry in daemon.ctl("ls")["versions"]]
