"""What `serve` tells a gateway on a cluster."""

from typing import Any

from pydantic import BaseModel

from workloads.artifacts import hub
from workloads.launchers.kubernetes.endpoint import manifests, names, supervisor
from workloads.serving import vllm
from workloads.serving.engine import EngineSpec
from workloads.serving.settings import GatewaySettings

SETTINGS_FILE = "endpoint.json"
MODEL_FOLDER, MODEL_IS_COMPLETE = "model", "model.complete"
"""In the engine's pod, under `manifests.FILES`."""


class ClusterSettings(BaseModel):
    """A gateway's settings on a cluster. They travel with its code, and hold no secret."""

    name: str
    id: str
    namespace: str
    revision: str = ""
    gateway: GatewaySettings
    engine_template: dict[str, Any]
    gpus: int
    startup_minutes: float

    def engine_job(self, spec: EngineSpec) -> dict[str, Any]:
        """Returns the Job that runs vLLM for `spec`. vLLM downloads a model of the hub, and is sent any other."""
        is_sent = not hub.is_on_hub(spec.model)
        model = f"{manifests.FILES}/{MODEL_FOLDER}" if is_sent else spec.model
        arguments = vllm.arguments(spec, model, host="0.0.0.0", port=names.ENGINE_PORT, gpus=self.gpus)
        arguments += ["--middleware", supervisor.MIDDLEWARE]  # not every cluster enforces the NetworkPolicy
        template = self.engine_template
        # Models that are sent all have one path, so the Job's name must tell them apart.
        annotations = template["metadata"].get("annotations", {}) | {"tuneyard.io/engine": spec.id}
        template = template | {"metadata": template["metadata"] | {"annotations": annotations}}
        return manifests.engine_job(template, ["vllm", "serve", *arguments], MODEL_IS_COMPLETE if is_sent else ".")
