"""Hosts in network namespaces, each with its own name, addresses and /etc/hosts.

They are wired only to each other, so any port number is free and nothing leaves the machine.
It takes root or user namespaces. With neither, the test is skipped.

    with Lan(cluster) as lan:
        a, b = lan.host("a", "10.0.0.1/24"), lan.host("b", "10.0.0.2/24")
        daemon = a.launch("--listen=0.0.0.0:7450", "--insecure")
"""

import os
import subprocess
import sys

from tests.needs import missing
from tools.cluster import BIN, Daemon, clean_environment

IS_ROOT = os.geteuid() == 0

FORWARDER = """
import contextlib, socket, sys, threading

def pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)

server = socket.create_server((sys.argv[1], int(sys.argv[2])))
print("listening", flush=True)
while True:
    with contextlib.suppress(OSError):
        near = server.accept()[0]
        far = socket.create_connection((sys.argv[3], int(sys.argv[4])))
        for ends in [(near, far), (far, near)]:
            threading.Thread(target=pump, args=ends).start()
    near = far = None
"""


class Namespace:
    """Lasts as long as a process that waits for its input to end."""

    def __init__(self, *unshare):
        self._keeper = subprocess.Popen(
            [*unshare, "sh", "-c", "ip link set lo up && echo made && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._processes = []
        self.pid = self._keeper.pid
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", f"--target={self.pid}", *user, "--net", "--mount", "--uts"]
        if (said := self._keeper.stdout.readline()) != "made\n":
            self.close()
            raise OSError(said.strip())

    def run(self, script):
        done = subprocess.run([*self.enter, "sh", "-ec", script], capture_output=True, text=True)
        if done.returncode != 0:
            raise OSError(f"{script}: {done.stderr.strip()}")
        return done.stdout

    def spawn(self, *command, **options):
        """Starts a process that is killed when the namespace is closed."""
        self._processes.append(subprocess.Popen([*self.enter, *map(str, command)], **options))
        return self._processes[-1]

    def close(self):
        for process in [*self._processes, self._keeper]:
            with process:
                process.kill()


class HostedDaemon(Daemon):
    def __init__(self, host, folder, name, flags):
        self.host = host
        super().__init__(folder, name, flags)

    def _spawn(self):
        command = [*self.host.enter, BIN / "rdmad", f"--socket={self.socket}", "--drain-seconds=0"]
        if self.name != self.host.name:
            command.append(f"--node-name={self.name}")
        with self.log.open("a") as log:
            return subprocess.Popen([*command, *self.flags], stderr=log, env=clean_environment())


class Host(Namespace):
    """It has no default route and no DNS, and knows only the names that it is told."""

    def __init__(self, lan, name):
        super().__init__(*lan.enter, "unshare", "--net", "--mount", "--uts")
        self.name = name
        self._lan = lan
        self.folder = lan.cluster.folder / name
        self.folder.mkdir()
        self._names = self.folder / "hosts"
        self.resolve({})
        self.run(
            f"hostname {name}; mount --bind {self._names} /etc/hosts\n"
            "[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf"
        )

    def resolve(self, addresses):
        """Replaces /etc/hosts. A name may have several addresses, with spaces between them."""
        lines = [f"{ip} {name}\n" for name, ips in addresses.items() for ip in ips.split()]
        self._names.write_text("127.0.0.1 localhost\n" + "".join(lines))

    def plug(self, interface, *addresses, switch="lan"):
        """Adds an interface. On a switch of its own, it is like Docker's bridge."""
        self._lan.wire(self, interface, switch)
        for address in addresses:
            self.add_address(address, interface)
        self.run(f"ip link set {interface} up")

    def add_address(self, address, interface="eth0"):
        self.run(f"ip address add {address} dev {interface} {'nodad' if ':' in address else ''}")

    def remove_address(self, address, interface="eth0"):
        self.run(f"ip address del {address} dev {interface}")

    def block(self, ip, port=None):
        """Keeps this host from calling that address, or one port of it. Calls from there pass."""
        self.run(f"ip rule add {self._rule(ip, port)}")

    def unblock(self, ip, port=None):
        self.run(f"ip rule del {self._rule(ip, port)}")

    @staticmethod
    def _rule(ip, port):
        return f"to {ip} {f'ipproto tcp dport {port}' if port else ''} prohibit"

    def forward(self, near, far):
        """Passes connections from one (IPv4 address, port) of this host to another, as NAT does."""
        process = self.spawn(sys.executable, "-c", FORWARDER, *near, *far, stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"listening\n"

    def launch(self, *flags, name=None):
        """Starts a daemon of the cluster here, and does not wait for it."""
        cluster = self._lan.cluster
        daemon = HostedDaemon(self, cluster.folder, name or self.name, list(map(str, flags)))
        cluster.daemons.append(daemon)
        return daemon


class Lan(Namespace):
    """Switches, and the hosts that are plugged into them. Use it as a context manager."""

    def __init__(self, cluster):
        self.cluster = cluster
        self._hosts = []
        self._switches = set()
        self._cables = 0
        user = [] if IS_ROOT else ["--map-root-user"]
        try:
            super().__init__("unshare", *user, "--net", "--mount", "--uts")
        except OSError as error:
            missing(f"cannot make a network namespace: {error}")
        try:
            self.run(
                "ip link add trial type bridge; ip link add near type veth peer name far\n"
                "ip rule add to 192.0.2.1 ipproto tcp dport 1 prohibit"
            )
        except OSError as error:
            self.close()
            missing(f"this kernel lacks bridges, veth or routing rules: {error}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self._hosts:
            host.close()
        self.close()

    def host(self, name, *addresses):
        """With addresses, it has them on eth0."""
        self._hosts.append(Host(self, name))
        if addresses:
            self._hosts[-1].plug("eth0", *addresses)
        return self._hosts[-1]

    def wire(self, host, interface, switch):
        if switch not in self._switches:
            self._switches.add(switch)
            self.run(f"ip link add {switch} type bridge; ip link set {switch} up")
        self._cables += 1
        self.run(
            f"ip link add cable{self._cables} type veth peer name {interface} netns {host.pid}\n"
            f"ip link set cable{self._cables} master {switch} up"
        )
