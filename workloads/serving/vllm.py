"""vLLM's command line, and the control of a running server through its HTTP routes."""

from abc import abstractmethod
from http import HTTPStatus
from typing import Any

import aiohttp

from workloads.errors import JobError, Reason, UnavailableError
from workloads.serving.engine import MODEL_NAME, Adapter, Engine, EngineSpec

VERSION = "0.30.0"
KEY_VARIABLE = "VLLM_API_KEY"
ENVIRON = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
"""What the server's environment needs, besides its key in KEY_VARIABLE."""
MAX_SEQUENCES = 128
"""How many answers an engine writes at once. Others wait.

On a GPU, a model with recurrent layers does not start without room for that many states. vLLM's own is up to 1,024.
"""

# vLLM's parser of tool calls, by the first of these texts that a chat template holds.
_TOOL_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "<|tool_call>": "gemma4",
    "<|tool_call_start|>": "lfm2",
    "<function_calls>": "olmo3",
    "[TOOL_CALLS]": "mistral",
    "<|channel|>": "openai",
    "Environment: ipython": "llama3_json",
}

# In seconds.
ANSWER_TIMEOUT, LOAD_TIMEOUT = 10, 300


def arguments(spec: EngineSpec, model: str, *, host: str, port: int, gpus: int = 1) -> list[str]:
    """Returns what follows `vllm serve`.

    Args:
        spec: What the engine serves.
        model: The spec's model as the server finds it: a folder on its disk, or the spec's Hugging Face name.
        host: The address to listen on.
        port: The port to listen on.
        gpus: How many GPUs share the model.
    """
    flags = [model, "--host", host, "--port", str(port), "--served-model-name", MODEL_NAME]
    flags += ["--max-model-len", "auto", "--language-model-only", "--disable-uvicorn-access-log"]
    flags += ["--max-num-seqs", str(MAX_SEQUENCES)]
    # A base model's own defaults, such as a repetition penalty, would change the answers that training scored.
    flags += ["--generation-config", "vllm"]
    # The files and the text that training read. vLLM would prefer those in Mistral's own formats.
    flags += ["--tokenizer-mode", "hf", "--config-format", "hf", "--load-format", "hf"]
    flags += ["--chat-template-content-format", "string"]
    # The gateway sends each result's template, and passes on none from a caller.
    flags.append("--trust-request-chat-template")
    if spec.revision and model == spec.model:
        flags += ["--revision", spec.revision]
    if gpus > 1:
        flags += ["--tensor-parallel-size", str(gpus)]
    if spec.max_rank:
        flags += ["--enable-lora", "--max-lora-rank", str(spec.max_rank), "--max-loras", str(spec.max_adapters)]
    if spec.mixed_experts:
        flags.append("--enable-mixed-moe-lora-format")
    if spec.tool_parser:
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", spec.tool_parser]
    return flags


def tool_parser_for(template: str) -> str:
    """Returns vLLM's parser for the tool calls of a chat `template`.

    Most templates write Hermes' notation, and so does training where a template has none.
    """
    return next((parser for text, parser in _TOOL_PARSERS.items() if text in template), "hermes")


class VllmEngine(Engine):
    """An engine with vLLM's routes. A subclass runs the server, and puts adapters where the server can read them."""

    @abstractmethod
    async def deliver(self, adapter: Adapter) -> str:
        """Makes the adapter's files readable for the server, and returns their folder's path there."""

    async def is_healthy(self) -> bool:
        """Returns whether the server answers its health check."""
        try:
            status, _ = await self._request("GET", "/health")
        except UnavailableError:
            return False
        return status == HTTPStatus.OK

    async def names(self) -> set[str]:
        """Returns the names in the server's list of models."""
        status, reply = await self._request("GET", "/v1/models")
        if status != HTTPStatus.OK:
            raise UnavailableError(f"the engine does not list its models: {_message(status, reply)}")
        return {model["id"] for model in reply["data"]}

    async def load(self, adapter: Adapter) -> None:
        """Delivers and loads an adapter. The errors are those of `Engine.load`."""
        if adapter.name in await self.names():
            return
        body: dict[str, Any] = {"lora_name": adapter.name, "lora_path": await self.deliver(adapter)}
        body["is_3d_lora_weight"] = adapter.mixed_experts
        status, reply = await self._request("POST", "/v1/load_lora_adapter", body, LOAD_TIMEOUT)
        if status == HTTPStatus.OK:
            return
        # vLLM answers 500 both for an adapter that it cannot take and when its worker has died.
        if not await self.is_healthy():
            raise UnavailableError(f"the engine failed while it loaded an adapter: {_message(status, reply)}")
        raise JobError(f"the engine refuses it: {_message(status, reply)}", Reason.VERIFICATION_FAILED)

    async def unload(self, name: str) -> None:
        """Unloads the adapter called `name`, if it is loaded."""
        status, reply = await self._request("POST", "/v1/unload_lora_adapter", {"lora_name": name})
        if status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            raise UnavailableError(f"the engine did not unload {name}: {_message(status, reply)}")

    async def _request(
        self, method: str, path: str, body: Any = None, seconds: int = ANSWER_TIMEOUT
    ) -> tuple[int, Any]:
        options: dict[str, Any] = {"headers": {"Authorization": f"Bearer {self.key}"}, "json": body}
        try:
            async with aiohttp.request(method, self.url + path, timeout=aiohttp.ClientTimeout(seconds), **options) as r:
                return r.status, await r.json() if r.content_type == "application/json" else None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"the engine does not answer ({type(error).__name__})") from error


def _message(status: int, reply: Any) -> str:
    try:
        return str(reply["error"]["message"])
    except (KeyError, TypeError):
        return f"HTTP {status}"
