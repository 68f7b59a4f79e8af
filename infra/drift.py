"""Tells whether a live object still is as it was applied."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from infra.kube import identity
from infra.plan import Manifest

Fingerprint = dict[str, str]
"""A digest of each thing that is watched, by its name."""


def fingerprint(wanted: Manifest, live: Manifest | None) -> Fingerprint:
    """Of the fields that `wanted` sets, as the server spells them. Defaults and others' additions do not count."""
    if live is None or "deletionTimestamp" in live["metadata"]:
        return {}
    wanted = {"data" if key == "stringData" else key: value for key, value in wanted.items() if key != "status"}
    return {
        identity(wanted): hashlib.sha256(json.dumps(_cut_to(wanted, live), sort_keys=True).encode()).hexdigest()[:16]
    }


def differences(applied: Mapping[str, str], now: Mapping[str, str]) -> str:
    """In words; empty if there are none."""
    changed = [name for name in applied if now.get(name) != applied[name]]
    return ", ".join(f"{name} {'was changed' if name in now else 'is missing'}" for name in changed)


def _cut_to(wanted: Any, live: Any) -> Any:
    # The server drops an empty map, which others may then fill.
    if isinstance(wanted, dict) and isinstance(live, dict | None):
        return {key: _cut_to(value, (live or {}).get(key)) for key, value in wanted.items()}
    if isinstance(wanted, list) and isinstance(live, list) and len(wanted) == len(live):
        return [_cut_to(*pair) for pair in zip(wanted, live, strict=True)]
    return live
