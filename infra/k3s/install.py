"""Makes a host the K3s node that the file describes, and changes nothing on one that already is."""

import contextlib
import hashlib
import re
import secrets
import time
from pathlib import Path

import yaml

from infra.k3s import nodes, offline
from infra.k3s.member import Member
from infra.k3s.removal import uninstall
from infra.k3s.shell import HostError
from infra.k3s.survey import Facts, addresses, survey
from infra.plan.k3s import API_PORT, config

READY_SECONDS, PAUSE = 600.0, 1.0
CONFIG = "/etc/rancher/k3s/config.yaml"
OURS = "/etc/rancher/k3s/tuneyard"
"""Tuneyard's folder on a host. K3s's uninstaller removes it, so its files last exactly as long as the node."""
TOKEN, STORE_KEYS = f"{OURS}/agent-token", f"{OURS}/store-keys"

INSTALLER_URL = "https://raw.githubusercontent.com/k3s-io/k3s/c5b158798933/install.sh"
INSTALLER_SHA256 = "f6dd79c73ff9823378e92cfc0855e725e5dea26c91e2b0c3f80d1d59c05d5f02"
"""The installer runs as root, so it is one fixed file. It installs any release of K3s, and checks that one's hash."""

_PUT = f"""
touch {OURS}/unfinished
(umask 022; mkdir -p "$(dirname "$1")")
cat >"$1.part"
echo "$3  $1.part" | sha256sum -c - >/dev/null
chmod "$2" "$1.part"
mv "$1.part" "$1"
"""
# The installer's own start would wait for ever on a node that cannot come up.
_INSTALL = f"""
umask 022
if [ "$3" = false ]; then
  if command -v curl >/dev/null; then curl -fsSL --retry 3 -o {offline.INSTALLER} {INSTALLER_URL}
  else wget -nv -O {offline.INSTALLER} {INSTALLER_URL}; fi
  if ! echo "{INSTALLER_SHA256}  {offline.INSTALLER}" | sha256sum -c - >/dev/null 2>&1; then
    rm {offline.INSTALLER}
    echo "the downloaded installer is not K3s's own, so it was not run. Check the host's proxy" >&2
    exit 1
  fi
fi
INSTALL_K3S_VERSION=$2 INSTALL_K3S_SKIP_DOWNLOAD=$3 INSTALL_K3S_SKIP_START=true sh {offline.INSTALLER} "$1"
"""


def install(member: Member, before: Member | None = None) -> None:
    """Installs or updates K3s on a host, and waits until its node is Ready.

    Args:
        member: The host.
        before: The settings with which it was last installed, if it was.

    Raises:
        HostError: If the host is unreachable or someone else's, or a step fails. A failed first install is undone.
    """
    facts = survey(member.login)
    if obstacle := ownership_conflict(member, facts):
        raise obstacle
    try:
        _install(member, facts, before)
    except HostError:
        # Pulumi keeps no record of a resource that failed, so no teardown would find this one.
        if facts.owner is None:
            with contextlib.suppress(HostError):
                uninstall(member)
        raise


def ownership_conflict(member: Member, facts: Facts) -> HostError | None:
    """Returns an error if `facts` show a K3s on the host that `member` may not change, and otherwise None."""
    platform, _, name = (facts.owner or "").partition("/")
    if facts.owner is None and (facts.k3s or facts.configured):
        fix = "Use that cluster as kind: existing, or remove it with k3s-uninstall.sh or k3s-agent-uninstall.sh."
        return HostError(member.name, "it has a K3s, or its /etc/rancher/k3s/config.yaml, that is not Tuneyard's", fix)
    if facts.owner in (None, member.owner):
        return None
    if platform == member.platform:
        fix = f"Keep name: {name}. To rename it, remove it from the file, run `up`, and add it again."
        return HostError(member.name, f'it is already this platform\'s node "{name}"', fix)
    return HostError(member.name, f'it belongs to the platform "{platform}"', "Remove it from that platform first.")


def drift(member: Member) -> str:
    """Describes how the host `member` differs from what `install` leaves. Returns an empty string if it does not."""
    facts = survey(member.login)
    if facts.owner != member.owner or not facts.k3s:
        return "K3s is not installed"
    if facts.k3s != member.version:
        return f"K3s is {facts.k3s}"
    if facts.unfinished or not facts.running:
        return "K3s is not running"
    if _hash_on(member, CONFIG) != _hash(_config(member, facts)):
        return f"{CONFIG} was changed"
    node = nodes.find(member)
    return "" if node and nodes.is_marked(member, node) else "its node, or a label or taint of it, is missing"


def kubeconfig(server: Member) -> str:
    """Returns the administrator's kubeconfig from `server`, with the address that works from this machine."""
    document = yaml.safe_load(server.login.run("cat /etc/rancher/k3s/k3s.yaml"))
    cluster, user, name = document["clusters"][0]["cluster"], document["users"][0]["user"], server.platform
    # K3s calls all three "default", which collides when kubeconfigs are merged.
    document |= {
        "clusters": [{"name": name, "cluster": cluster | {"server": f"https://{server.login.hostname()}:{API_PORT}"}}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    }
    return yaml.safe_dump(document)


def store_keys(server: Member) -> list[str]:
    """Returns the built-in store's access key and secret key, from `server`."""
    return server.login.run(f"cat {STORE_KEYS}").split()


def _install(member: Member, facts: Facts, before: Member | None) -> None:
    run = member.login.run
    if not member.is_server:
        nodes.lift_ban(member)
        if facts.owner is None:
            nodes.delete(member)
    run(f'(umask 022; mkdir -p /etc/rancher/k3s); mkdir -p {OURS}; echo "$1" >{OURS}/owner', member.owner)
    files: dict[str, bytes | Path] = {CONFIG: _config(member, facts)}
    if member.offline:
        files |= offline.files(member.offline, facts.machine)
    if member.is_server:
        # Agents get a token of their own, since the server's would make each of them an administrator.
        made = {TOKEN: secrets.token_hex(32), STORE_KEYS: f"{secrets.token_hex(10).upper()} {secrets.token_hex(20)}"}
        files |= {place: text.encode() for place, text in made.items() if not _hash_on(member, place)}
    else:
        # This form of it also holds the hash of the server's certificate authority, which the agent checks.
        files[TOKEN] = member.server.run("cat /var/lib/rancher/k3s/server/agent-token").encode()
    changed = [place for place, content in files.items() if _put(member, place, content)]
    registered = facts.running and nodes.find(member)
    if changed or facts.unfinished or facts.k3s != member.version or not registered:
        _start(member)
    nodes.mark(member, _await_ready(member), before)
    if member.is_server and member.login.probe_port(API_PORT) != "open":
        cause = f"this machine cannot reach its API at {member.login.hostname()}:{API_PORT}"
        raise HostError(member.name, cause, "Open that port to this machine, and run this again.")
    run(f"rm -f {OURS}/unfinished")


def _config(member: Member, facts: Facts) -> bytes:
    own = addresses(member.login, member.private_address, facts)
    server = None if member.is_server else addresses(member.server, member.server_private_address, facts)
    token = {"agent-token-file" if member.is_server else "token-file": TOKEN}
    heading = "# Written by Tuneyard. Put settings of your own in config.yaml.d/, beside this file.\n"
    return (heading + yaml.safe_dump(config(member.name, member.network, own, server) | token)).encode()


def _put(member: Member, place: str, content: bytes | Path) -> bool:
    """Writes a file on the host if it differs, and returns whether it did."""
    if _hash_on(member, place) == (wanted := _hash(content)):
        return False
    member.login.run(_PUT, place, "755" if place == offline.BINARY else "600", wanted, stdin=content)
    return True


def _hash(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_on(member: Member, place: str) -> str:
    return member.login.run('[ ! -e "$1" ] || sha256sum <"$1"', place)[:64]


def _start(member: Member) -> None:
    run, role = member.login.run, "server" if member.is_server else "agent"
    run(f"touch {OURS}/unfinished\n{_INSTALL}", role, member.version, "true" if member.offline else "false")
    if (installed := run("k3s --version").split()[2]) != member.version:
        cause = f"the k3s that was installed is {installed}, and cluster.version is {member.version}"
        raise HostError(member.name, cause, "Make them agree.")
    # Pods keep running while K3s is stopped.
    run('systemctl stop "$1"; systemctl start --no-block "$1"', member.service)


def _await_ready(member: Member) -> dict:
    deadline = time.monotonic() + READY_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(HostError):  # neither answers until K3s is up
            member.login.run('systemctl is-active -q "$1"', member.service)
            if (node := nodes.find(member)) and nodes.is_ready(node):
                return node
        time.sleep(PAUSE)
    log = member.login.run('journalctl -u "$1" -n 10 --no-pager -o cat || true', member.service)
    ports = "" if member.is_server else f"It has to reach TCP port {API_PORT} of the server. "
    raise HostError(
        member.name,
        f"its node was not Ready within {READY_SECONDS:g} s",
        f"{ports}K3s last said:\n" + re.sub(r"K10\w+::\S+", "[token]", log).rstrip(),
    )
