"""What a job's pods install."""

from pathlib import Path

from workloads.config.kinds import CommandSpec, Spec

# What keeps the job's log and status. The versions are open, so that the image's and the program's own choices stand.
LIGHT = (
    *("azure-identity", "botocore", "filelock", "numpy", "obstore>=0.12,<0.13", "packaging", "pydantic>=2.12,<3"),
    *("ruamel.yaml>=0.18", "safetensors", "tenacity>=9", "webencodings", "nvidia-ml-py"),
)
TO_VERIFY = ("httpx2", "huggingface-hub")
# Nearly all of the 5 GB that a worker installs.
NEEDING_TORCH = ("accelerate", "bitsandbytes", "peft", "torch", "trl")
_NOT_FOR_JOBS = ("aiohttp==", "kubernetes==")
_FOR_GATEWAYS = (
    *("aiohttp", "azure-identity", "botocore", "filelock", "httpx2", "huggingface-hub", "jinja2", "kubernetes"),
    *("numpy", "obstore", "packaging", "pydantic", "pyyaml", "ruamel.yaml", "safetensors", "tenacity", "tokenizers"),
    "webencodings",
)


def pinned() -> tuple[str, ...]:
    """Returns the pinned requirements of a job that loads a model."""
    return tuple(line for line in _pins() if not line.startswith(_NOT_FOR_JOBS))


def of_a_gateway() -> tuple[str, ...]:
    """Returns the pinned requirements of an endpoint's gateway, which loads no model."""
    return tuple(line for line in _pins() if line.partition("==")[0] in _FOR_GATEWAYS)


def of(spec: Spec) -> tuple[str, ...]:
    """Returns the requirements of the job that `spec` describes, besides the user's own."""
    if spec.kind.needs_trainer:
        return pinned()
    return LIGHT + TO_VERIFY if isinstance(spec, CommandSpec) and spec.adapter else LIGHT


def _pins() -> list[str]:
    lines = Path(__file__).with_name("requirements.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]
