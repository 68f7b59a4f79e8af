"""Takes a host out of the cluster, whether or not it is still there."""

from infra.k3s import nodes
from infra.k3s.member import Member
from infra.k3s.shell import AbsentError, HostError
from infra.plan.k3s import API_PORT

# A host that was reinstalled, or given to another platform, is left as it is.
_UNINSTALL = """
[ "$(cat /etc/rancher/k3s/tuneyard/owner 2>/dev/null)" = "$1" ] || exit 0
if command -v "$2-uninstall.sh" >/dev/null; then "$2-uninstall.sh"
else rm -rf /etc/rancher/k3s /var/lib/rancher/k3s /usr/local/bin/k3s; fi
"""


def remove(member: Member, cluster_goes: bool = False) -> str | None:
    """Drains and uninstalls the host. Gives a warning if it could not be reached, and so may still have K3s."""
    if not _server_is_there(member, cluster_goes) or member.is_server:
        return _uninstall_if_there(member)
    node = nodes.find(member)
    try:
        member.login.run("true")
    except AbsentError as error:
        if nodes.is_ready(node):
            fix = "Mend its SSH or turn it off, and run this again. For a new host key, list it with that key first."
            raise HostError(member.name, f"{error.cause}, yet its node is Ready", fix) from None
    # The pods of a node that is down never confirm that they have stopped. They go with the node.
    if nodes.is_ready(node) and not cluster_goes:
        nodes.drain(member)
    warning = _uninstall_if_there(member)
    nodes.delete(member)
    return warning


def uninstall(member: Member) -> None:
    member.login.run(_UNINSTALL, member.owner, member.service)


def _server_is_there(member: Member, cluster_goes: bool) -> bool:
    try:
        return bool(member.server.run("command -v k3s || true"))
    except AbsentError as error:
        if member.server.answers_on(API_PORT):
            raise HostError(member.server.name, f"{error.cause}, yet K3s answers", "Mend its SSH first.") from None
        if not cluster_goes:
            fix = "If the server is gone for good, run: python -m infra teardown --cluster-gone"
            raise HostError(member.server.name, error.cause, fix) from None
        return False


def _uninstall_if_there(member: Member) -> str | None:
    try:
        uninstall(member)
    except AbsentError as error:
        return f"host {member.name}: {error.cause}. If it comes back, run {member.service}-uninstall.sh on it."
    return None
