"""The README of an export: what the model was trained on, its scores and its recipe.

It is made to be published. So it gives the names of files but not their folders or buckets, and escapes every name.
"""

import json
import re
from typing import Any

from ...core.config import Config
from ...core.records import Evaluation, TaskScores, shown_tasks
from ...core.text import counted
from ...storage.run.checkpoints import Manifest
from ...storage.run.state import Origin
from ...storage.store import urls


def model_card(
    name: str,
    manifest: Manifest,
    evaluation: Evaluation | None,
    tasks: TaskScores,
    origins: tuple[Origin, ...],
    *,
    raw: bool,
    has_code: bool,
    padding: range,
) -> str:
    """`padding` has the ids that only pad the vocabulary, where the export still has their rows."""
    config = manifest.config
    dataset = manifest.plan.dataset
    facts = {
        "Steps": f"{manifest.step:,} of {manifest.plan.total_steps:,}",
        "Tokens trained on": f"{manifest.tokens:,}",
        "Corpus": ", ".join(_escape(urls.basename(source.path)) for source in config.data.train),
        "Dataset": f"{counted(dataset.documents, 'document')}, {dataset.train_tokens:,} training tokens",
        "Dataset fingerprint": f"`{dataset.fingerprint}`",
        "Last trained on": f"{_escape(manifest.machine.device_name)}, {manifest.machine.precision}",
    }
    if origins:
        facts["Started from"] = ", from ".join(_escape(_public_name(origin.source)) for origin in origins)
    if evaluation:
        facts |= {f"Validation {name}": value for name, value in evaluation.replace(tasks={}).shown.items()}
        facts["Validation loss"] += f" on {evaluation.tokens:,} tokens"
    facts |= {_escape(name): value for name, value in shown_tasks(tasks).items()}

    lines = []
    if not raw:
        lines += ["---", "library_name: transformers", "pipeline_tag: text-generation", "---", ""]
    lines += [f"# {_escape(name)}", "", "A language model trained with Milepost."]
    if has_code and not raw:
        lines += ["Its network is the Python code in this folder, so load it with `trust_remote_code=True`."]
    if padding:
        lines += [f"The ids from {padding.start:,} up only pad the vocabulary. Never sample them."]
    lines += ["", "| | |", "|---|---|"]
    lines += [f"| {label} | {value} |" for label, value in facts.items()]
    lines += ["", "## Recipe", "", "```json", json.dumps(_recipe(config), indent=2), "```", ""]
    return "\n".join(lines)


def _recipe(config: Config) -> dict[str, Any]:
    recipe = config.model_dump(mode="json", include={"seed", "model", "train"}, exclude_none=True)
    if config.model.factory:
        recipe["model"]["factory"] = urls.basename(config.model.factory)
    if config.model.transformers:
        recipe["model"] = {"model_type": config.model.transformers.get("model_type")}  # The rest is in config.json.
    return recipe


def _public_name(source: str) -> str:
    """Cuts an absolute path or a URL down to its last part. A name on the Hub, as in `owner/model`, stays whole."""
    return urls.basename(source) if source.startswith("/") or not urls.is_local(source) else source


def _escape(text: str) -> str:
    """Keeps a name from being read as Markdown or HTML."""
    return re.sub(r"[^\w .,/@()-]|_", lambda match: f"&#{ord(match[0])};", text)
