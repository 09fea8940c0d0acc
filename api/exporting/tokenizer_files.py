"""The tokenizer of an export. It gives the ids that training had, and keeps its source's other settings."""

import base64
import json
from typing import Any

from tokenizers import Tokenizer as Theirs
from tokenizers import processors

from ...storage.pretrained import TOKENIZER_FILES, SourceFiles
from ...storage.tokenizer.conversion import sentencepiece_as_json
from ...storage.tokenizer.templates import template_of
from ...storage.tokenizer.tokenizer import Tokenizer


def definition_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the content of `tokenizer.json`. It adds the BOS token if training did, and no other."""
    record = tokenizer.record
    text = (
        sentencepiece_as_json(base64.b64decode(record.definition))
        if record.kind == "sentencepiece"
        else record.definition
    )
    theirs = Theirs.from_str(text)
    if theirs.encode("a").ids == [*tokenizer.begin, *theirs.encode("a", add_special_tokens=False).ids]:
        return dict(json.loads(text))
    theirs.post_processor = None
    for token in tokenizer.begin:
        name = tokenizer.name_of(token)
        theirs.post_processor = processors.TemplateProcessing([name, "$A"], [name, "$A", "$B:1"], [(name, token)])
    return dict(json.loads(theirs.to_str()))


def tokenizer_files(tokenizer: Tokenizer, source: SourceFiles, context: int, *, raw: bool) -> dict[str, Any]:
    if raw and tokenizer.record.kind == "sentencepiece":
        return {"tokenizer.model": base64.b64decode(tokenizer.record.definition)}
    end = tokenizer.name_of(tokenizer.end_of_text)
    settings = source.parsed("tokenizer_config.json") or {
        "bos_token": tokenizer.bos_name or end,
        "pad_token": end,
        "add_bos_token": bool(tokenizer.begin),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    settings = (
        {"eos_token": end}
        | ({"bos_token": tokenizer.bos_name} if tokenizer.bos_name else {})
        | source.parsed("special_tokens_map.json")
        | settings
    )
    settings["model_max_length"] = max(settings.get("model_max_length") or 0, context)
    for key, added in (("add_bos_token", bool(tokenizer.begin)), ("add_eos_token", False)):
        settings |= {key: added} if key in settings else {}
    if "chat_template.jinja" not in source.files:
        settings["chat_template"] = settings.get("chat_template") or template_of(tokenizer)
    definition = definition_of(tokenizer)
    is_as_published = tokenizer.record.kind != "sentencepiece" and definition == json.loads(tokenizer.record.definition)
    # A family's own class may undo our changes, and the code that `auto_map` names is not stored.
    if settings.pop("auto_map", None) or not (is_as_published and settings.get("tokenizer_class")):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    kept = {name: text for name, text in source.files.items() if name in TOKENIZER_FILES}
    return kept | {"tokenizer.json": json.dumps(definition, ensure_ascii=False), "tokenizer_config.json": settings}
