"""Hosts with a real sshd, each in network, mount and process namespaces of its own, on a bridge with no way out.

A host's /etc, /var, /run, /sys and /usr/local/bin are folders of the test. K3s is the stand-in of standin/.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from obstore.store import MemoryStore

from infra.k3s.install import INSTALLER_SHA256
from tests.bed.relay import CLONE_NEWNET
from tests.commands import until
from tests.infra.platforms import k3s
from tests.programs import conda_prefix

STANDIN = Path(__file__).with_name("standin")
PATH = "/usr/local/bin:/usr/bin:/bin"
PROGRAMS = {
    "curl": 'echo "curl $*" >>/var/calls; while [ "$1" != -o ]; do shift; done; cp /var/standin/install.sh "$2"',
    # The host takes the stand-in's hash for the pinned installer's.
    "sha256sum": '[ "$1" = -c ] || exec /usr/bin/sha256sum "$@"\n'
    f"sed s/{INSTALLER_SHA256}/{hashlib.sha256((STANDIN / 'install.sh').read_bytes()).hexdigest()}/ "
    '| /usr/bin/sha256sum "$@"',
    "df": "echo /dev/disk 104857600 0 $(cat /var/free-kib)",
    "journalctl": "cat /var/journal",
    "modinfo": "exit 1",
    "modprobe": "exit 1",
    "tailscale": 'echo "tailscale $*" >>/var/calls',
    "sudo": '[ "$USER" = admin ] || { echo "sudo: a password is required" >&2; exit 1; }\n'
    'shift; exec /run/sudo/setpriv --reuid=0 --regid=0 --clear-groups "$@"',
}


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


@contextlib.contextmanager
def network(name):
    """One like the bed's, for tests that need no cluster."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("hosts in namespaces need root and iproute2")
    ip("netns", "add", name)
    try:
        ip("-n", name, "link", "add", "br0", "up", "type", "bridge")
        ip("-n", name, "address", "add", "10.77.0.1/24", "dev", "br0")
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


@contextlib.contextmanager
def inside(namespace):
    """Meanwhile this thread, and all that it starts, has only that network."""

    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0

    # obstore starts its threads at first use and keeps them: born in there, they would cut later tests off.
    MemoryStore().put("wake", b"")
    with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", namespace).open() as there:
        enter(there)
        try:
            yield
        finally:
            enter(home)


@contextlib.contextmanager
def open_lab(namespace, folder, bed=None):
    """The test process is the user's laptop, with an ssh that reads nothing of this machine's own."""
    lab = Lab(namespace, folder, bed)
    with pytest.MonkeyPatch.context() as patch, inside(namespace):
        patch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
        try:
            yield lab
        finally:
            for host in lab.hosts:
                host.power_off()
                ip("-n", namespace, "route", "delete", "unreachable", host.address)
                ip("-n", namespace, "neighbour", "flush", host.address)


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


class Lab:
    def __init__(self, namespace, folder, bed):
        self.namespace, self.folder, self.bed, self.hosts = namespace, folder, bed, []
        self.openssh = conda_prefix("openssh") / "bin"
        self.public_key = self.new_key(folder / "key")
        self.known_hosts, self.ssh_config, self.ssh_calls = (folder / n for n in ("known_hosts", "config", "ssh-calls"))
        settings = f"UserKnownHostsFile {self.known_hosts}\nIdentityFile {folder / 'key'}\nIdentityAgent none\n"
        # Many people have the last line, and it must not turn the check off.
        write(self.ssh_config, f"{settings}GlobalKnownHostsFile /dev/null\nStrictHostKeyChecking no\n")
        ssh = f'#!/bin/sh\necho "$*" >>{self.ssh_calls}\nexec {self.openssh}/ssh -F {self.ssh_config} "$@"\n'
        write(folder / "bin/ssh", ssh, 0o755)

    def host(self, name, **hardware):
        self.hosts.append(Host(self, name, 100 + len(self.hosts), **hardware))
        return self.hosts[-1]

    def hosts_of_the_bed(self):
        """Returns a server and an agent, named after the bed's nodes. The server has its node's disk."""
        server, agent, disk = self.host("node1"), self.host("node2"), self.bed.state / "n1/varlib/tuneyard"
        disk.mkdir(exist_ok=True)
        (server / "/var/lib").mkdir()
        (server / "/var/lib/tuneyard").symlink_to(disk)
        return server, agent

    def new_key(self, path):
        path.unlink(missing_ok=True)
        subprocess.run([self.openssh / "ssh-keygen", "-qt", "ed25519", "-N", "", "-f", path], check=True)
        return Path(f"{path}.pub").read_text().strip()


def platform(*hosts, cluster=None, **keys):
    """A file that lists `hosts`, each a Host or an entry."""
    entries = [host.entry() if isinstance(host, Host) else host for host in hosts]
    return k3s({"hosts": entries} | (cluster or {}), **keys)


class Host:
    """By default it is one of the example's agents: Ubuntu 24.04, two GPUs and no driver."""

    def __init__(self, lab, name, number, *, cpus=8, memory=47, gpus=2, known=True):
        self.lab, self.name, self.address = lab, name, f"10.77.0.{number}"
        self.root, self._link, self._process = lab.folder / f"host-{number}", f"host{number}", None
        self._namespace = f"{lab.namespace}-{self._link}"
        self._lay_out(cpus, memory, gpus)
        self.host_key = lab.new_key(self / "/etc/host_key")
        if known:
            with lab.known_hosts.open("a") as file:
                print(self.address, self.host_key, file=file)
        self._boot()

    def entry(self, **keys):
        return {"name": self.name, "address": f"admin@{self.address}"} | keys

    def put(self, path, text, mode=0o644):
        write(self / path, text, mode)

    def program(self, name, script):
        self.put(f"/usr/local/bin/{name}", f"#!/bin/sh\n{script}\n", 0o755)

    def __truediv__(self, path):
        """Where a path of the host is on this machine."""
        return self.root / path.lstrip("/")

    def calls(self):
        """What the stand-in has recorded since the last time that this was asked."""
        lines = (self / "/var/calls").read_text().splitlines()
        self.put("/var/calls", "")
        return lines

    def change_key(self):
        """What runs on the host keeps running."""
        self.host_key = self.lab.new_key(self / "/etc/host_key")
        subprocess.run(self.console("sh", "-c", "kill -HUP 1"), check=True)
        scan = [self.lab.openssh / "ssh-keyscan", self.address]
        until(lambda: self.host_key.split()[1].encode() in subprocess.run(scan, capture_output=True).stdout, every=0.05)

    def ip(self, *arguments):
        ip("-n", self._namespace, *arguments)

    def network(self):
        return inside(self._namespace)

    def console(self, *command):
        """`command` as one that runs on the host."""
        kinds = {"mount": "mnt", "net": "net", "pid": "pid_for_children"}
        namespaces = [f"--{flag}=/proc/{self._process.pid}/ns/{kind}" for flag, kind in kinds.items()]
        return ["nsenter", *namespaces, "env", f"PATH={PATH}", *map(str, command)]

    def power_off(self):
        if self._process:
            ip("-n", self.lab.namespace, "link", "delete", self._link)
            self._process.kill()
            self._process.wait()
            self._process = None
            ip("-n", self.lab.namespace, "route", "add", "unreachable", self.address)  # so that no test waits for it
            ip("netns", "delete", self._namespace)

    def _boot(self):
        ip("netns", "add", self._namespace)
        outer = ["-n", self.lab.namespace, "link"]
        ip(*outer, "add", self._link, "up", "master", "br0", "type", "veth", "peer", "eth0", "netns", self._namespace)
        self.ip("address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            self.ip("link", "set", link, "up")
        self.ip("route", "add", "default", "via", "10.77.0.1")
        unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "--propagation=private"]
        boot = ["sh", STANDIN / "boot.sh", self.root, self.lab.openssh / "sshd"]
        with (self.root / "sshd.log").open("w") as log:
            command = ["nsenter", f"--net=/run/netns/{self._namespace}", *unshare, *boot]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        until(self._listens, every=0.02)

    def _listens(self):
        assert self._process.poll() is None, (self.root / "sshd.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex((self.address, 22)) == 0

    def _lay_out(self, cpus, memory, gpus):
        users = {"root": 0, "admin": 1000, "guest": 1001, "sshd": 100}
        sshd = [f"SetEnv PATH={PATH}", "HostKey /etc/host_key", "AuthorizedKeysFile /etc/authorized_keys"]
        sshd += ["StrictModes no", "PasswordAuthentication no", "PerSourcePenalties no", "PidFile none"]
        files = {
            "/etc/passwd": "".join(f"{name}:x:{n}:{n}::/var:/bin/sh\n" for name, n in users.items()),
            "/etc/os-release": 'ID=ubuntu\nVERSION_ID="24.04"\n',
            "/etc/sshd_config": "\n".join(sshd),
            "/etc/authorized_keys": self.lab.public_key,
            "/sys/fs/cgroup/cgroup.controllers": "cpuset cpu io memory pids\n",
            "/cpuinfo": "processor : 0\n" * cpus,
            "/meminfo": f"MemTotal: {memory << 20} kB\n",
            "/var/free-kib": str(200 << 20),
            "/var/python": sys.executable,
            "/var/calls": "",
        }
        # Each GPU also has a function for audio, and the board has a display controller of another make.
        devices = [("0x10de", "0x030000"), ("0x10de", "0x040300")] * gpus + [("0x1a03", "0x030000")]
        for number, (vendor, kind) in enumerate(devices):
            files |= {f"/sys/bus/pci/devices/{number}/vendor": vendor, f"/sys/bus/pci/devices/{number}/class": kind}
        for path, text in files.items():
            self.put(path, text)
        for path in ("/var/empty", "/run/sudo", "/run/systemd/system", "/sys/module/wireguard", "/usr/local/sbin"):
            (self / path).mkdir(parents=True)
        for name, script in PROGRAMS.items():
            self.program(name, script)
        shutil.copytree(STANDIN, self / "/var/standin")
        shutil.copy(STANDIN / "systemctl", self / "/usr/local/bin")
        shutil.copytree("/etc/alternatives", self / "/etc/alternatives", symlinks=True)
        shutil.copy("/etc/ld.so.cache", self / "/etc")
        if (python := Path(sys.executable).resolve()).is_relative_to("/usr/local/bin"):
            shutil.copy(python, self / str(python))
        if bed := self.lab.bed:
            shutil.copy(bed.state / "admin.conf", self / "/var")
            (self / "/var/kubectl").symlink_to(bed.state.parent / "bin/kubectl")
