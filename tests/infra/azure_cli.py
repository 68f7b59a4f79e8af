"""An `az` that answers the two commands that Tuneyard and the Azure SDK run."""

import json
import os

from tests.infra.program.mocks import DEPLOYER, SUBSCRIPTION, token

TOKEN = token({"oid": DEPLOYER})
ACCOUNT = {"id": SUBSCRIPTION, "name": "Research", "tenantId": SUBSCRIPTION, "user": {"name": "alice@example.com"}}


def install_az(folder, monkeypatch, *, logged_in=True):
    (folder / "show.json").write_text(json.dumps(ACCOUNT))
    (folder / "get-access-token.json").write_text(json.dumps({"accessToken": TOKEN, "expires_on": 4102444800}))
    answer = 'cat "$(dirname "$0")/$2.json"' if logged_in else "echo \"Please run 'az login'.\" >&2; exit 1"
    (folder / "az").write_text(f"#!/bin/sh\n{answer}\n")
    (folder / "az").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
