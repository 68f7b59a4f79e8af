"""The model's tokenizer exactly as AutoTokenizer builds it, without loading torch.

tokenizer.json alone will not do: transformers rebuilds many tokenizers, and the model is served with the rebuilt one.
AutoTokenizer imports torch wherever it is installed, and transformers decides only once whether it is, so hiding torch
in this process would break any training that follows. A child process, which cannot see torch, does the building.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from workloads.errors import InputError


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    templates: dict[str, str]
    """The chat templates by name: default, and in a few models tool_use. A base model has none."""
    special_tokens: dict[str, Any]
    """What a template knows as bos_token, eos_token and so on."""


def load(model: Path) -> Vocabulary:
    described = _describe(str(model)) if "torch" in sys.modules else _describe_in_a_child(model)
    if "error" in described:
        raise InputError(
            f"model: the tokenizer in {model} cannot be loaded ({described['error']}). "
            "Use a model that has a tokenizer.json, and needs no code of its own."
        )
    tokenizer = Tokenizer.from_str(described["tokenizer"])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return Vocabulary(tokenizer, described["templates"], described["special_tokens"])


def _describe(model: str) -> dict[str, Any]:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False, local_files_only=True)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # each tokenizer class fails in its own way, the Rust ones with a bare Exception
        return {"error": str(error).strip().partition("\n")[0] or type(error).__name__}
    if backend.get_vocab_size(with_added_tokens=False) <= len(tokenizer.all_special_tokens) + 3:
        return {"error": "its files are missing"}
    templates = tokenizer.chat_template or {}
    return {
        "tokenizer": backend.to_str(),
        "templates": templates if isinstance(templates, dict) else {"default": templates},
        "special_tokens": tokenizer.special_tokens_map,
    }


def _describe_in_a_child(model: Path) -> dict[str, Any]:
    program = (
        "import json, sys; sys.path[:] = sys.argv[2:]; sys.modules['torch'] = None\n"
        f"from {__name__} import _describe; print(json.dumps(_describe(sys.argv[1])))"
    )
    command = [sys.executable, "-c", program, str(model), *sys.path]
    with ThreadPoolExecutor(1) as pool:
        child = pool.submit(subprocess.run, command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        import_module("transformers.utils.chat_template_utils")  # needed next, and as slow as the child
    if child.result().returncode:
        return {"error": child.result().stderr.strip().rpartition("\n")[2]}
    return json.loads(child.result().stdout.splitlines()[-1])
