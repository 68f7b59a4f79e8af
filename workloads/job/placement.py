"""The job's keys that say where it runs, and on what. This is all of a job that a launcher sees."""

import re
from typing import Literal

from pydantic import NonNegativeInt, field_validator

from workloads.files import Strict

# KubeRay's limit. It holds on this machine too, so that a run can move to a cluster and resume there.
LONGEST_NAME = 47


class Placement(Strict):
    name: str | None = None
    """The run's name. The same name again resumes it. By default llm-training- and ten digits."""
    store: str | None = None
    """Where results go: azure://CONTAINER@ACCOUNT.blob.core.windows.net/, s3://BUCKET/, pvc://CLAIM/ or a folder."""
    target: Literal["local", "rayjob"] | None = None
    """Where it runs. By default the platform recorded in .tuneyard/, or else this machine."""
    workers: NonNegativeInt = 4
    """Training processes, with one GPU each. With 0 the head trains alone."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What trains. With cpu it is the processor, whatever is reserved."""
    env: dict[str, str] = {}
    """Environment variables for the job. Not for secrets: they are stored with it."""
    context: str | None = None
    """The kube context. By default the platform's, or else the current one."""
    namespace: str = "ray"
    """The namespace of the job's pods."""
    queue: str = "default"
    """The Kueue LocalQueue, or none on a cluster without Kueue."""
    image: str = "mcr.microsoft.com/aks/ai-runtime/ray:py3.12-ray2.55.1-cuda13.0"
    """The image of the job's pods."""
    ray_version: str = "2.55.1"
    """The version of Ray in that image."""
    configmap_name: str | None = None
    """The ConfigMap that carries the code. By default it is named after the job."""

    @field_validator("name")
    @classmethod
    def _is_a_kubernetes_name(cls, name: str | None) -> str | None:
        if name is not None and len(name) > LONGEST_NAME:
            raise ValueError(f'"{name}" has {len(name)} characters; shorten it to {LONGEST_NAME}')
        if name is not None and not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
            raise ValueError(f'"{name}" must start with a letter, and hold only a-z, 0-9 and inner hyphens')
        return name
