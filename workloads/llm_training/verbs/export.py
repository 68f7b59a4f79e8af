"""export."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from workloads.llm_training import display
from workloads.llm_training.app import Json, app, client_at
from workloads.llm_training.flags import PlaceFlags
from workloads.llm_training.verbs.results import Result


@app.command(sort_key=15)
def export(
    result: Result = None,
    /,
    *,
    format: Annotated[
        Literal["gguf", "ollama", "hub"], Parameter(help="For llama.cpp, for Ollama, or for the Hugging Face hub.")
    ],
    out: Annotated[Path, Parameter(help="A new or empty folder.")],
    adapter_only: Annotated[bool, Parameter(help="For gguf: leave the base model out.", negative=())] = False,
    skip_check: Annotated[bool, Parameter(help="Do not run the export in its engine.", negative=())] = False,
    flags: PlaceFlags = None,
    json: Json = False,
) -> None:
    """Write a result for llama.cpp, Ollama or the Hugging Face hub, and check it in the engine if that is installed."""
    exported = client_at(flags).export(result, format=format, out=out, adapter_only=adapter_only, skip_check=skip_check)
    console = display.console(as_json=json)
    console.print(f"Exported {exported.result} to {out}: {', '.join(exported.files)}")
    if exported.comparison:
        verdict = "Verified" if exported.comparison.is_conclusive else "Not conclusive"
        console.print(f"{verdict} in {exported.checked_in}. {exported.comparison}")
    else:
        console.print(f"No engine has run it, because {exported.not_checked}.")
    console.print(f"Use it with: cd {shlex.quote(str(out))} && {exported.command}")
    if format == "ollama":
        console.print('On its routes under /v1 Ollama ignores the Modelfile\'s temperature: send "temperature": 0.')
    if json:
        display.print_json({"folder": str(out.expanduser().absolute())} | exported.to_json())
