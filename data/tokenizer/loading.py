"""Loads a tokenizer from a file, a folder or the Hugging Face Hub.

A folder or a Hub name gives the ids of transformers' `AutoTokenizer`. A file that is named itself splits text as it
says, whatever class the settings beside it name, and gains the tokens that they declare. Files that leave nothing to
work out are read here, and all others by transformers. Runs of the first two versions of the rules read every
tokenizer here, and knew only the tokens in its main file.
"""

import base64
import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

import tokenizers

from ...core.errors import BadInputError, MilepostError
from ...storage.store import digest_of, urls
from ..corpus.listing import find_files
from ..corpus.remote import open_url
from ..corpus.rules import CURRENT_RULES, Rules
from ..pretrained import TOKENIZER_FILES, TOOL_TEMPLATE_FILE, VOCABULARY_FILES, hub_file
from .auto import resolve
from .bpe import bytes_tokenizer
from .engines import open_sentencepiece, require_sentencepiece
from .tokenizer import END_OF_TEXT, Tokenizer, TokenizerRecord, tokenizer_of

log = logging.getLogger(__name__)

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_CHOICES = "Give `bytes`, a Hugging Face name, a tokenizer.json or SentencePiece file, or {vocab_size: 4096}."
# Bounds what is read if the path names some other, huge file.
_MAX_FILE_BYTES = 256 << 20
_SETTINGS = "tokenizer_config.json"
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_CLASS_KEYS = ("model_type", "model_name", "tokenizer_class")
"""transformers chooses a tokenizer's class by these keys of the model's config, if its own settings name none."""
_TOKEN_LISTS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")

Files = dict[str, bytes]


def is_path(name: str) -> bool:
    """Loading a config makes every path absolute, so anything else is a Hub name."""
    return name.startswith("/") or not urls.is_local(name)


def load_tokenizer(
    name: str, bos: bool | Literal["auto"] = False, rules: Rules = CURRENT_RULES, stored: Tokenizer | None = None
) -> Tokenizer:
    """`stored` is a run's own tokenizer, with the same `bos`. It is the result if `name` still stands for it."""
    if name == "bytes":
        return with_bos(bytes_tokenizer(), bos)
    try:
        if rules < Rules.V3:
            return _as_earlier_rules_load(name, bos)
        files, is_folder = _files_of(name)
        record = _self_contained(files, is_folder=is_folder)
        if record:
            return with_bos(tokenizer_of(record), bos)
        if not is_folder:
            files = _with_generic_class(files)
        files_sha256 = digest_of({file: hashlib.sha256(content).hexdigest() for file, content in files.items()})
        if stored and stored.record.files_sha256 == files_sha256:
            return stored  # Another version of transformers might read the same files in another way.
        if any(file.endswith(".model") for file in files):
            require_sentencepiece()
        source = name if is_folder and urls.is_local(name) else files
        loaded = with_bos(tokenizer_of(_by_transformers(name, source, files_sha256)), bos)
        if stored and loaded.record.replace(files_sha256=stored.record.files_sha256) == stored.record:
            return stored
        return loaded
    except MilepostError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise BadInputError(f"{name} is not a tokenizer that Milepost can load: {error}", _CHOICES) from None


def _files_of(name: str) -> tuple[Files, bool]:
    """Returns the files that decide the ids, under their usual names, and whether `name` is a whole folder."""
    main, beside = _locate(name)
    files = {file: text.encode() for file, text in settings_beside(name).items()}
    if main is not None:
        files["tokenizer.json" if _is_json(main) else "tokenizer.model"] = main
    else:
        files |= _vocabulary_file(name, beside)
        if _SETTINGS not in files:
            beside(_SETTINGS)  # This raises if the Hub could not be asked for it.
        if "vocab.json" in files:
            files["merges.txt"] = beside("merges.txt") or b""
        with suppress(BadInputError):  # Offline, the Hub's cache cannot say that a file does not exist.
            config = json.loads(beside("config.json") or b"{}")
            choice = {key: config[key] for key in _CLASS_KEYS if config.get(key)}
            if choice:
                files["config.json"] = json.dumps(choice).encode()
    with suppress(BadInputError):
        added = beside("added_tokens.json")
        if added:
            files["added_tokens.json"] = added
    return files, main is None


def _vocabulary_file(name: str, beside: Callable[[str], bytes | None]) -> Files:
    for file in VOCABULARY_FILES:
        content = beside(file)
        if content:
            return {file: content}
    raise _no_tokenizer(name)


def _with_generic_class(files: Files) -> Files:
    settings = json.loads(files.get(_SETTINGS, b"{}")) | {"tokenizer_class": _GENERIC_CLASS}
    settings.pop("auto_map", None)
    return files | {_SETTINGS: json.dumps(settings).encode()}


def _self_contained(files: Files, *, is_folder: bool) -> TokenizerRecord | None:
    """Reads the tokenizer without transformers, or returns None if that could give other ids.

    The main file must have every token that the others declare, and no class may be named that would rebuild it.
    """
    settings = json.loads(files.get(_SETTINGS, b"{}"))
    is_generic = settings.get("tokenizer_class", _GENERIC_CLASS) in (_GENERIC_CLASS, "TokenizersBackend")
    if is_folder and ("config.json" in files or not is_generic):
        return None
    mapped = json.loads(files.get("special_tokens_map.json", b"{}"))
    named = _tokens_by_role(mapped | settings)
    listed = [*json.loads(files.get("added_tokens.json", b"{}")), *_listed_tokens(settings), *_listed_tokens(mapped)]

    definition = files.get("tokenizer.json")
    model = files.get("tokenizer.model") or files.get("spiece.model")
    if definition:
        special = {added["content"] for added in json.loads(definition).get("added_tokens", ()) if added["special"]}
        # A list may also change a token that is there, so that it takes the spaces around it, for example.
        if listed or mapped or not special.issuperset(named.values()):
            return None
        record = _from_json(definition, named)
        record = record.replace(begin=_own_beginning(record, {}))
    elif model:
        if is_folder and len(files) > 1:
            return None
        record = _from_sentencepiece(model)
        if not set(tokenizer_of(record).pieces.values()).issuperset([*listed, *named.values()]):
            return None
        record = record.replace(begin=_own_beginning(record, settings))
    else:
        return None
    return _with_templates(record, _templates_in(files, settings), named)


def _tokens_by_role(settings: dict[str, Any]) -> dict[str, str]:
    """Returns the tokens that have a role, such as `eos_token`."""
    named = {}
    for role, setting in settings.items():
        name = _token_name(setting)
        if name and role.endswith("_token"):
            named[role] = name
    return named


def _listed_tokens(settings: dict[str, Any]) -> list[str | None]:
    names = []
    for key in _TOKEN_LISTS:
        tokens = settings.get(key) or ()
        if isinstance(tokens, dict):
            tokens = tokens.values()
        names += [_token_name(token) for token in tokens]
    return names


def _templates_in(files: Files, settings: dict[str, Any]) -> dict[str, str | None]:
    """Files of templates replace all those in the settings."""
    names = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE_FILE}
    in_files: dict[str, str | None] = {kind: files[file].decode() for kind, file in names.items() if file in files}
    return in_files or {kind: _named_template(settings, kind) for kind in names}


def _by_transformers(name: str, source: str | Files, files_sha256: str) -> TokenizerRecord:
    resolved = resolve(source, files_sha256)
    if resolved["warning"]:
        log.warning("The tokenizer %s is read without the class that it names: %s.", name, resolved["warning"])
    record = _from_json(resolved["definition"].encode(), resolved["named_tokens"])
    record = record.replace(begin=_own_beginning(record, {}), files_sha256=files_sha256)
    return _with_templates(record, resolved["templates"], resolved["named_tokens"])


def _with_templates(
    record: TokenizerRecord, templates: Mapping[str, str | None], named: dict[str, str]
) -> TokenizerRecord:
    chat = templates.get("default")
    tool = templates.get("tool_use")
    others = named.keys() - {"bos_token", "eos_token"}
    mentioned = {role: named[role] for role in sorted(others) if role in f"{chat} {tool}"}
    return record.replace(
        begin_of_text=named.get("bos_token"), chat_template=chat, tool_template=tool, template_tokens=mentioned or None
    )


def _as_earlier_rules_load(name: str, bos: bool | Literal["auto"]) -> Tokenizer:
    """What this returns must not change, since a stored run is refused if its tokenizer has another hash."""
    main, beside = _locate(name)
    main = main or beside("tokenizer.json") or beside("tokenizer.model") or beside("spiece.model")
    if not main:
        raise _no_tokenizer(name)
    settings = json.loads(beside(_SETTINGS) or b"{}")
    template = beside("chat_template.jinja")
    record = _from_json(main, settings) if _is_json(main) else _from_sentencepiece(main)
    record = record.replace(
        begin_of_text=_token_name(settings.get("bos_token")),
        chat_template=template.decode() if template else _named_template(settings, "default"),
    )
    if bos is False:  # A run of format 1 comes here, and it knew no more than this.
        return tokenizer_of(record)
    others = settings_beside(name)
    named = json.loads(others.get("special_tokens_map.json", "{}"))
    record = record.replace(
        begin_of_text=record.begin_of_text or _token_name(named.get("bos_token")),
        tool_template=others.get(TOOL_TEMPLATE_FILE) or _named_template(settings, "tool_use"),
    )
    return with_bos(tokenizer_of(record.replace(begin=_own_beginning(record, settings))), bos)


def _no_tokenizer(name: str) -> BadInputError:
    return BadInputError(f"No tokenizer.json or tokenizer.model is at {name}.", _CHOICES)


def _is_json(content: bytes) -> bool:
    return content.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{")


def with_bos(tokenizer: Tokenizer, bos: bool | Literal["auto"]) -> Tokenizer:
    """Returns the tokenizer with or without a BOS token before each document. `auto` leaves it as it is."""
    if bos == "auto" or bos == bool(tokenizer.begin):
        return tokenizer
    record = tokenizer.record
    begin: tuple[int, ...] = ()
    if bos:
        begin = _own_beginning(record, {}) or _own_beginning(record, {"add_bos_token": True})
        if not begin:
            raise no_bos_token()
    return tokenizer_of(record.replace(begin=begin))


def within_rows(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """Drops the ids from `rows` up if all are special tokens that no document or template gives.

    A class adds its family's default tokens, and publishers add one for padding, without a row in the model for them.
    """
    record = tokenizer.record
    if tokenizer.vocabulary <= rows or record.kind != "tokenizers":
        return tokenizer
    templates = f"{record.chat_template} {record.tool_template} {record.template_tokens} {record.begin_of_text}"
    needed = (tokenizer.end_of_text, *tokenizer.begin)
    special = tokenizer.special_tokens
    unused = {token for name, token in special.items() if token not in needed and name not in templates}
    definition = json.loads(record.definition)
    if len(definition["model"]["vocab"]) > rows or not unused.issuperset(range(rows, tokenizer.vocabulary)):
        return tokenizer
    definition["added_tokens"] = [added for added in definition["added_tokens"] if added["id"] < rows]
    return tokenizer_of(record.replace(definition=json.dumps(definition, ensure_ascii=False, separators=(",", ":"))))


def no_bos_token() -> BadInputError:
    return BadInputError("data.bos is true, and the tokenizer has no BOS token.", "Leave data.bos out.")


def settings_beside(name: str) -> dict[str, str]:
    """Returns the text of the tokenizer's other files, which an export keeps."""
    files: dict[str, str] = {}
    if name == "bytes":
        return files
    _, beside = _locate(name)
    for file in TOKENIZER_FILES:
        with suppress(BadInputError):  # Offline, the Hub's cache cannot say that a file does not exist.
            content = beside(file)
            if content:
                files[file] = content.decode("utf-8-sig", "replace")
    return files


def _locate(name: str) -> tuple[bytes | None, Callable[[str], bytes | None]]:
    """Returns the file that `name` is, if it is one, and a function that reads those beside it."""
    if not is_path(name):
        return None, lambda file: _read(hub_file(name, file))
    main = _read(name)
    folder = name if main is None else urls.parent(name)
    return main, lambda file: _read(f"{folder}/{file}")


def _own_beginning(record: TokenizerRecord, settings: dict[str, Any]) -> tuple[int, ...]:
    """Finds the id that the tokenizer puts before a text: by its post-processor, or else by `add_bos_token`."""
    if record.kind == "sentencepiece":
        # Llama's class, the usual one for such a model, adds it unless it is told not to.
        adds = settings.get("add_bos_token", str(settings.get("tokenizer_class")).startswith("Llama"))
        token = open_sentencepiece(base64.b64decode(record.definition)).bos_id()
        return (token,) if adds and token >= 0 else ()
    if not settings.get("add_bos_token") and "Processing" not in record.definition:
        return ()  # No post-processor can add a token, so the tokenizer need not be built.
    tokenizer = tokenizers.Tokenizer.from_str(record.definition)
    encoding = tokenizer.encode("a")
    if encoding.special_tokens_mask[:1] == [1]:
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
    end_of_text = open_sentencepiece(data).eos_id()
    if end_of_text < 0:
        raise ValueError("it has no end-of-sentence piece to put between documents")
    return TokenizerRecord(kind="sentencepiece", definition=base64.b64encode(data).decode(), end_of_text=end_of_text)


def _token_name(setting: Any) -> str | None:
    name = setting.get("content") if isinstance(setting, dict) else setting
    return name if isinstance(name, str) else None


def _named_template(settings: dict[str, Any], name: str) -> str | None:
    templates = settings.get("chat_template")
    if not isinstance(templates, list):
        templates = [{"name": "default", "template": templates}]
    template = next((named["template"] for named in templates if named["name"] == name), None)
    return template if isinstance(template, str) else None
