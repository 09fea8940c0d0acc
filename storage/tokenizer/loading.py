"""Loads a tokenizer from a file, a folder or the Hugging Face Hub."""

import base64
import json
import logging
from collections.abc import Callable
from typing import Any

import tokenizers

from ...core.errors import BadInputError, MilepostError
from ..corpus.access import open_url
from ..corpus.listing import find_files
from ..pretrained import hub_file
from ..store import urls
from .bpe import bytes_tokenizer
from .tokenizer import END_OF_TEXT, Tokenizer, TokenizerRecord, open_sentencepiece, tokenizer_of

log = logging.getLogger(__name__)

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_CHOICES = "Give `bytes`, a Hugging Face name, a tokenizer.json or SentencePiece file, or {vocab_size: 4096}."
_MAX_FILE_BYTES = 256 << 20


def is_path(name: str) -> bool:
    """Loading a config makes every path absolute, so anything else is a Hub name."""
    return name.startswith("/") or not urls.is_local(name)


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return bytes_tokenizer()
    beside: Callable[[str], bytes | None]
    if not is_path(name):
        beside, main = lambda file: _read(hub_file(name, file)), None
    else:
        main = _read(name)
        folder = name if main is None else urls.parent(name)
        beside = lambda file: _read(f"{folder}/{file}")  # noqa: E731
    if not (main := main or beside("tokenizer.json") or beside("tokenizer.model") or beside("spiece.model")):
        raise BadInputError(f"No tokenizer.json or tokenizer.model is at {name}.", _CHOICES)
    try:
        settings = json.loads(beside("tokenizer_config.json") or b"{}")
        template = beside("chat_template.jinja")
        is_json = main.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{")
        record = _from_json(main, settings) if is_json else _from_sentencepiece(main)
        return tokenizer_of(
            record.replace(
                begin_of_text=_token_name(settings.get("bos_token")),
                chat_template=template.decode() if template else _default_template(settings),
            )
        )
    except MilepostError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise BadInputError(f"{name} is not a tokenizer that Milepost can load: {error}", _CHOICES) from None


def _read(url: str | None) -> bytes | None:
    if url is None or not any(file.named for file in find_files(url)):
        return None
    with open_url(url) as file:
        return file.read(_MAX_FILE_BYTES)


def _from_json(data: bytes, settings: dict[str, Any]) -> TokenizerRecord:
    # Stored truncation and padding would cut or pad every document.
    definition = json.loads(data) | {"truncation": None, "padding": None}
    if definition["model"].get("dropout"):  # it would make the tokens random
        definition["model"]["dropout"] = None
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    names = (_token_name(settings.get("eos_token")), *_USUAL_ENDS)
    name = next((name for name in names if name and tokenizer.token_to_id(name) is not None), END_OF_TEXT)
    if not any(added["content"] == name and added["special"] for added in definition.get("added_tokens", ())):
        if tokenizer.token_to_id(name) is None:
            log.warning("The tokenizer has no end-of-text token, so %s is added to it.", name)
        tokenizer.add_special_tokens([name])
        definition = json.loads(tokenizer.to_str())
    text = json.dumps(definition, ensure_ascii=False, separators=(",", ":"))
    return TokenizerRecord(kind="tokenizers", definition=text, end_of_text=tokenizer.token_to_id(name))


def _from_sentencepiece(data: bytes) -> TokenizerRecord:
    if (end_of_text := open_sentencepiece(data).eos_id()) < 0:
        raise ValueError("it has no end-of-sentence piece to put between documents")
    return TokenizerRecord(kind="sentencepiece", definition=base64.b64encode(data).decode(), end_of_text=end_of_text)


def _token_name(setting: Any) -> str | None:
    name = setting.get("content") if isinstance(setting, dict) else setting
    return name if isinstance(name, str) else None


def _default_template(settings: dict[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((named["template"] for named in template if named["name"] == "default"), None)
    return template if isinstance(template, str) else None
