"""S3, and stores that speak its protocol."""

import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from obstore.store import S3Store

from workloads.errors import InputError, Reason, UnavailableError
from workloads.storage.backend import Backend, Scheme, http_options

URL = re.compile(r"s3://(?P<bucket>[a-z0-9][a-z0-9.-]{2,62})(/(?P<prefix>.*))?")
ENDPOINT = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
ADDRESS = (*ENDPOINT, "AWS_REGION", "AWS_DEFAULT_REGION")
KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", *ADDRESS)
FIX = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to an identity that can read and write it."
BUILT_IN = "tuneyard-built-in"
"""How the names of the buckets in a K3s platform's built-in store start. At Amazon they would be a stranger's."""
BUILT_IN_FIX = "A team's key opens only its own store, where its earlier runs were copied: give a name, and no URL."


def _backend(url: str, environ: Mapping[str, str]) -> Backend:
    parts = URL.fullmatch(url)
    if not parts:
        raise InputError(f"{url} should read s3://BUCKET/, with the bucket in lower case")

    def connect() -> S3Store:
        if parts["bucket"].startswith(BUILT_IN) and not any(map(environ.get, ENDPOINT)):
            raise InputError(
                f"{url} is in a platform's built-in store, and you have no key to it. The platform gives one to its "
                "users and to each team's members: run `connect` again, or ask its administrator. "
                "With --target local, no key is fetched.",
                Reason.FORBIDDEN,
            )
        keys = {
            "access_key_id": environ.get("AWS_ACCESS_KEY_ID"),
            "secret_access_key": environ.get("AWS_SECRET_ACCESS_KEY"),
        }
        token = {"session_token": environ.get("AWS_SESSION_TOKEN")}
        settings = keys | token if all(keys.values()) else _profile(url, environ.get("AWS_PROFILE") or None)
        for name, variables in {
            "endpoint": ENDPOINT,
            "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
        }.items():
            settings[name] = next(filter(None, map(environ.get, variables)), settings.get(name))
        given: dict[str, Any] = {name: value for name, value in settings.items() if value}
        # obstore also reads this process's own variables, which must not prevail over those of `environ`.
        if "endpoint" in given:
            given["aws_endpoint_url_s3"] = given["endpoint"]
        if all(keys.values()) and os.environ.get("AWS_SESSION_TOKEN"):
            given.setdefault("session_token", "")
        return S3Store(parts["bucket"], **given, **http_options(given.get("endpoint", "")))

    return Backend(connect, parts["prefix"] or "", BUILT_IN_FIX if parts["bucket"].startswith(BUILT_IN) else FIX)


def _keys_for(url: str, environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in KEYS if environ.get(name)} if environ.get("AWS_ACCESS_KEY_ID") else {}


def _profile(url: str, name: str | None) -> dict[str, Any]:
    """AWS's own look-up (profiles, single sign-on, web identity), less its probe of the metadata address."""
    import botocore.session
    from botocore import exceptions

    def current() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        again = datetime.now(UTC) + timedelta(minutes=10)  # botocore renews them when they need it
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": again,
        }

    try:
        session = botocore.session.Session(profile=name)
        for provider in ("iam-role", "env"):  # keys come from the given variables, which may not be this process's
            session.get_component("credential_provider").remove(provider)
        credentials = session.get_credentials()
        if credentials is None:
            raise InputError(f"there are no credentials for {url}. {FIX}")
        current()
        profile = session.get_scoped_config()
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        unreachable = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
        raise (UnavailableError if unreachable else InputError)(f"cannot sign in to {url}: {error}") from error
    return {"credential_provider": current, "region": profile.get("region"), "endpoint": profile.get("endpoint_url")}


SCHEME = Scheme(
    name="s3",
    form="s3://BUCKET/",
    backend=_backend,
    variables=(*KEYS, "AWS_PROFILE"),
    address_variables=ADDRESS,
    identity_variable="AWS_ACCESS_KEY_ID",
    keys_for=_keys_for,
    needs_keys=True,
)
