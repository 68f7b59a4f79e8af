"""K3s's part of the program: a look at every host, then the server, then its agents side by side."""

import json
from pathlib import Path

from infra.k3s.member import members
from infra.plan import Plan, seaweed
from infra.plan.k3s import Hosts
from infra.program.ground import Ground, guards
from infra.program.hosts import Node, StoreFolder, Survey


def build_k3s(plan: Plan) -> Ground:
    hosts: Hosts = plan.site.cluster
    guarded, (first, *others) = guards(plan, {}), members(plan)
    described = [hosts.settings.model_dump_json(), *(n.shape.model_dump_json() for n in hosts.nodes if n.shape)]
    survey = Survey({"spec": json.dumps(described), "file": str(plan.file)}, [guarded.cluster, guarded.storage])
    if hosts.store_folder:
        StoreFolder(first, hosts.store_folder, [guarded.storage])
    files = _listing(first.offline) if first.offline else ""
    server = Node(first, files, "", [survey])
    agents = [Node(member, files, server.cluster, [server]) for member in others]
    return Ground(
        ready=[server, *agents],
        kubeconfig=server.kubeconfig,
        values={seaweed.ACCESS_KEY: server.access_key, seaweed.SECRET_KEY: server.secret_key},
    )


def _listing(folder: Path) -> str:
    """Cheaper than hashing archives of many gigabytes. A file that was only touched is not sent again."""
    files = [(path.name, path.stat()) for path in sorted(folder.glob("[!.]*")) if path.is_file()]
    return json.dumps({name: [status.st_size, int(status.st_mtime)] for name, status in files})
