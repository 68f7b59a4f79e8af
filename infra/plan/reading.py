"""Reads a platform file, and the files that it names. No other module of `infra.plan` reads from disk."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from infra.plan import planner
from infra.plan.charts import LocalCharts, addons
from infra.plan.checks import find_faults
from infra.plan.faults import SPELLING, Fault, Location, certain
from infra.plan.partial import valid_part
from infra.plan.parts import Plan, Site
from infra.spec import Platform
from workloads.config.files import MOST_FAULTS_LISTED, describe_fault, line_of, read_yaml
from workloads.errors import InputError
from workloads.storage.schemes import is_url


class _AsHelmReads(yaml.SafeLoader):
    """A YAML loader that keeps dates as text, as Helm does. An image's tag may look like a date."""


_AsHelmReads.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_plan(path: Path) -> Plan:
    """Reads a platform file and plans it.

    Args:
        path: The platform file.

    Returns:
        The plan.

    Raises:
        InputError: With every fault in the file.
    """
    if not os.path.lexists(path):
        raise InputError(
            f"cannot read {path}: there is no such file. Name a platform's file, or write one: docs/platform.md has an "
            "example, and the repository's platform.yaml is another."
        )
    document, folder = read_yaml(path), path.resolve().parent
    messages: list[str] = []
    invalid: set[Location] = set()
    try:
        platform: Platform | None = Platform.model_validate(document)
    except ValidationError as error:
        messages = [line_of(document, each["loc"]) + describe_fault(Platform, each) for each in error.errors()]
        platform, invalid = valid_part(document)
        # A malformed name is kept, so only a fault about its spelling is a repeat.
        invalid |= {(*each["loc"], SPELLING) for each in error.errors()}
    if platform:
        site = planner.plan_site(platform)
        local, chart_faults = _read_charts(platform, folder)
        faults = [*find_faults(platform, site, local), *chart_faults, *_missing_datasets(platform, site, folder)]
        messages += [fault.message for fault in certain(faults, invalid)]
        if not messages:
            return planner.make_plan(platform, path.resolve(), local)
    if len(messages) == 1:
        raise InputError(f"{path}: {messages[0]}")
    listed = messages[:MOST_FAULTS_LISTED]
    more = [f"and {len(messages) - len(listed):,} more"] if len(messages) > len(listed) else []
    raise InputError("\n  ".join([f"{path} has {len(messages)} faults", *listed, *more]))


def _missing_datasets(platform: Platform, site: Site, folder: Path) -> Iterator[Fault]:
    for upload in planner.plan_uploads(platform, site, folder):
        if not is_url(upload.source) and not Path(upload.source).exists():
            yield Fault(f"datasets.{upload.folder}: there is no {upload.source}. Give viggo, a path or a URL")


def _read_charts(platform: Platform, folder: Path) -> tuple[LocalCharts, list[Fault]]:
    local, faults = LocalCharts(), []
    for key, addon, operator in addons(platform, "install"):
        if platform.charts and not is_url(platform.charts):
            charts, version = folder / Path(platform.charts).expanduser(), operator.version
            candidates = [charts / f"{operator.chart}-{version}.tgz", charts / operator.chart]
            if found := next(filter(Path.exists, candidates), None):
                local.paths[key] = str(found)
            else:
                oci = operator.origin.startswith("oci://")
                source = f"{operator.origin}/{operator.chart}" if oci else f"{operator.chart} --repo {operator.origin}"
                message = f"charts: there is no {candidates[0]}. Get it with: helm pull {source} --version {version}"
                faults.append(Fault(message, f"addons.{key}.state", f"addons.{key}.version"))
        if addon.values:
            try:
                local.values[key] = _read_values(folder / Path(addon.values).expanduser())
            except InputError as error:
                faults.append(Fault(f"addons.{key}.values: {error}"))
    return local, faults


def _read_values(path: Path) -> dict[str, Any]:
    read_yaml(path)  # for its messages; Helm needs the numbers and booleans that it leaves as text
    return yaml.load(path.read_bytes(), _AsHelmReads) or {}
