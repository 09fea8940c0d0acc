"""Loads a tokenizer from a file, a folder or the Hugging Face Hub."""

import base64
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import tokenizers

from ...core.errors import BadInputError, MilepostError
from ..corpus.access import open_url
from ..corpus.listing import find_files
from ..pretrained import TOKENIZER_FILES, TOOL_TEMPLATE_FILE, hub_file
from ..store import urls
from .bpe import bytes_tokenizer
from .engines import open_sentencepiece
from .tokenizer import END_OF_TEXT, Tokenizer, TokenizerRecord, tokenizer_of

log = logging.getLogger(__name__)

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_CHOICES = "Give `bytes`, a Hugging Face name, a tokenizer.json or SentencePiece file, or {vocab_size: 4096}."
_MAX_FILE_BYTES = 256 << 20


def is_path(name: str) -> bool:
    """Loading a config makes every path absolute, so anything else is a Hub name."""
    return name.startswith("/") or not urls.is_local(name)


def load_tokenizer(name: str, bos: bool | Literal["auto"] = False) -> Tokenizer:
    if name == "bytes":
        return with_bos(bytes_tokenizer(), bos)
    main, beside = _locate(name)
    if not (main := main or beside("tokenizer.json") or beside("tokenizer.model") or beside("spiece.model")):
        raise BadInputError(f"No tokenizer.json or tokenizer.model is at {name}.", _CHOICES)
    try:
        settings = json.loads(beside("tokenizer_config.json") or b"{}")
        template = beside("chat_template.jinja")
        is_json = main.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{")
        record = _from_json(main, settings) if is_json else _from_sentencepiece(main)
        record = record.replace(
            begin_of_text=_token_name(settings.get("bos_token")),
            chat_template=template.decode() if template else _named_template(settings, "default"),
        )
        if bos is False:  # A run of format 1 comes here, and its tokenizer must keep its hash.
            return tokenizer_of(record)
        others = settings_beside(name)
        named = json.loads(others.get("special_tokens_map.json", "{}"))
        record = record.replace(
            begin_of_text=record.begin_of_text or _token_name(named.get("bos_token")),
            tool_template=others.get(TOOL_TEMPLATE_FILE) or _named_template(settings, "tool_use"),
        )
        return with_bos(tokenizer_of(record.replace(begin=_own_beginning(record, settings))), bos)
    except MilepostError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise BadInputError(f"{name} is not a tokenizer that Milepost can load: {error}", _CHOICES) from None


def with_bos(tokenizer: Tokenizer, bos: bool | Literal["auto"]) -> Tokenizer:
    """`auto` leaves the tokenizer as it is."""
    if bos == "auto" or bos == bool(tokenizer.begin):
        return tokenizer
    record = tokenizer.record
    begin = _own_beginning(record, {}) or _own_beginning(record, {"add_bos_token": True}) if bos else ()
    if bos and not begin:
        raise no_bos_token()
    return tokenizer_of(record.replace(begin=begin))


def no_bos_token() -> BadInputError:
    return BadInputError("data.bos is true, and the tokenizer has no BOS token.", "Leave data.bos out.")


def settings_beside(name: str) -> dict[str, str]:
    """Returns the text of the tokenizer's other files, which an export keeps."""
    files: dict[str, str] = {}
    beside = _locate(name)[1]
    for file in TOKENIZER_FILES if name != "bytes" else ():
        with suppress(BadInputError):  # Offline, the Hub's cache cannot say that a file does not exist.
            files |= {file: content.decode("utf-8-sig", "replace")} if (content := beside(file)) else {}
    return files


def _locate(name: str) -> tuple[bytes | None, Callable[[str], bytes | None]]:
    """Returns the file that `name` is, if it is one, and a function that reads those beside it."""
    if not is_path(name):
        return None, lambda file: _read(hub_file(name, file))
    folder = name if (main := _read(name)) is None else urls.parent(name)
    return main, lambda file: _read(f"{folder}/{file}")


def _own_beginning(record: TokenizerRecord, settings: dict[str, Any]) -> tuple[int, ...]:
    """Finds the id that the tokenizer puts before a text: by its post-processor, or else by `add_bos_token`."""
    if record.kind == "sentencepiece":
        # Llama's class, the usual one for such a model, adds it unless it is told not to.
        adds = settings.get("add_bos_token", str(settings.get("tokenizer_class")).startswith("Llama"))
        token = open_sentencepiece(base64.b64decode(record.definition)).bos_id()
        return (token,) if adds and token >= 0 else ()
    if not settings.get("add_bos_token") and "Processing" not in record.definition:
        return ()
    tokenizer = tokenizers.Tokenizer.from_str(record.definition)
    if (encoding := tokenizer.encode("a")).special_tokens_mask[:1] == [1]:
        return (encoding.ids[0],)
    token = tokenizer.token_to_id(record.begin_of_text or "") if settings.get("add_bos_token") else None
    return () if token is None else (token,)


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


def _named_template(settings: dict[str, Any], name: str) -> str | None:
    templates = settings.get("chat_template")
    listed = templates if isinstance(templates, list) else [{"name": "default", "template": templates}]
    template = next((named["template"] for named in listed if named["name"] == name), None)
    return template if isinstance(template, str) else None
