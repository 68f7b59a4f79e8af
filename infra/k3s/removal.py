"""Takes a host out of the cluster, whether or not it is still there."""

from infra.k3s import nodes
from infra.k3s.member import Member
from infra.k3s.shell import AbsentError, HostError
from infra.plan.k3s import API_PORT

# A host that was reinstalled, or given to another platform, is left as it is. K3s's uninstaller would take the user's
# own settings along, which a second attempt or a rebuilt platform needs again.
_UNINSTALL = """
folder=/etc/rancher/k3s kept=/etc/rancher/k3s.kept
[ "$(cat $folder/tuneyard/owner 2>/dev/null)" = "$1" ] || exit 0
uninstaller=$2-uninstall.sh; shift 2
mkdir -p -m 755 $kept
for name; do [ ! -e "$folder/$name" ] || cp -a "$folder/$name" $kept; done
# It would also withdraw the routes that the host's Tailscale advertises, none of which are ours.
echo '#!/bin/sh' >$folder/tuneyard/tailscale; chmod 700 $folder/tuneyard/tailscale; PATH=$folder/tuneyard:$PATH
if command -v "$uninstaller" >/dev/null; then "$uninstaller"; else rm -rf /var/lib/rancher/k3s /usr/local/bin/k3s; fi
rm -rf $folder
rmdir $kept 2>/dev/null || mv $kept $folder
"""


def remove(member: Member, cluster_goes: bool = False) -> str | None:
    """Drains a host, uninstalls K3s from it, and deletes its Node.

    Args:
        member: The host.
        cluster_goes: Whether the whole cluster is being removed, so that only the uninstall is needed.

    Returns:
        A warning if the host was unreachable, and so may still have K3s. Otherwise None.

    Raises:
        HostError: If the node cannot be drained, or SSH fails on a host that is evidently still up.
    """
    if not _server_is_there(member, cluster_goes) or member.is_server or cluster_goes:
        return _uninstall_if_there(member)
    # The pods of a node that is down never confirm that they have stopped. They go with the node.
    if nodes.is_ready(nodes.find(member)):
        try:
            member.login.run("true")
        except AbsentError as error:
            fix = "Fix its SSH or turn it off, and run this again. For a new host key, list it with that key first."
            raise HostError(member.name, f"{error.cause}, yet its node is Ready", fix) from None
        nodes.drain(member)
    if warning := _uninstall_if_there(member):
        nodes.ban(member)
    nodes.delete(member)
    return warning


def uninstall(member: Member) -> None:
    """Uninstalls K3s from the host `member`, if it is still that member, and keeps the user's own K3s settings."""
    users_own = ["config.yaml.d", *([] if member.offline else ["registries.yaml"])]
    member.login.run(_UNINSTALL, member.owner, member.service, *users_own)


def _server_is_there(member: Member, cluster_goes: bool) -> bool:
    try:
        return bool(member.server.run("command -v k3s || true"))
    except AbsentError as error:
        if member.server.probe_port(API_PORT) == "open":
            raise HostError(member.server.name, f"{error.cause}, yet K3s answers", "Fix its SSH first.") from None
        if not cluster_goes:
            fix = "If the server is gone for good, run: tuneyard teardown --cluster-gone"
            raise HostError(member.server.name, error.cause, fix) from None
        return False


def _uninstall_if_there(member: Member) -> str | None:
    try:
        uninstall(member)
    except AbsentError as error:
        return f"host {member.name}: {error.cause}. If it comes back, run {member.service}-uninstall.sh on it."
    return None
