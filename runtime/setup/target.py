"""Turns a target, which is a config file or a run, into the config that it stands for now."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core.config import Config
from ...core.config.contract import CONTRACT_SECTIONS
from ...core.config.loading import (
    MAX_CONFIG_BYTES,
    Settings,
    anchor_paths,
    merge,
    nest,
    parse_settings,
    require_settings,
    validate,
)
from ...core.errors import BadInputError
from ...core.text import encoding_of
from ...data.pretrained import is_architecture
from ...storage.run.checkpoints import Reference
from ...storage.run.formats import chunk_defaults
from ...storage.run.ledger import Head, open_run, read_head, require_unused
from ...storage.store import Store, open_store, urls
from .init_from import Start, open_origin, open_start
from .request import Written

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


class Target(NamedTuple):
    config: Config
    store: Store
    head: Head
    given: Settings
    """The caller spelled these out, as opposed to what comes from the store or the defaults."""
    start: Start | None = None
    """`init_from` supplies this, until the run has a checkpoint of its own."""
    names_own_code: bool = False
    """This says whether `model.factory` stands in a config file on this machine."""
    names_own_tasks: bool = False
    """This says the same of `evaluate.tasks`."""
    chooses_seq_len: bool = False
    """`train.seq_len` is a default, which may still be raised to fit the data."""


def open_target(
    target: str, overrides: Mapping[str, Any], defaults: Settings | None = None, written: Written | None = None
) -> Target:
    """`written` stands in for a config file, as for an arm of a sweep."""
    url = urls.absolute(target)
    given = anchored(nest(overrides), None)
    if (written := written or read_config(url)) is None:
        if "run" in given:
            raise BadInputError(
                "`run` cannot be set on a run.", "To start a new run from this one, use `milepost branch`."
            )
        head, state = open_run(store := open_store(url))
        require_settings(nest(overrides))
        settings = merge(state.config.model_dump(mode="json"), given, resolved=True) | {"run": store.url}
        config = validate(settings, f"The config of {target}")
        start = _start(config.init_from, head) if config.init_from and not state.checkpoints else None
        is_open = state.chooses_seq_len and not state.plan and _setting(given, "train", "seq_len") in (None, "auto")
        return Target(config, store, head, given, start, chooses_seq_len=is_open)

    own_code, own_tasks = (
        written.is_own and _setting(written.settings, *key) is not None and _setting(given, *key) is None
        for key in (("model", "factory"), ("evaluate", "tasks"))
    )
    given = merge(written.settings, given)
    if _setting(given, "train", "seq_len") == "auto":  # The default that it asks for may come with the weights.
        given = given | {"train": {key: value for key, value in given["train"].items() if key != "seq_len"}}
    if not isinstance(given.get("run"), str) or not given["run"]:
        validate(given, target)
    head = read_head(store := open_store(given["run"]))
    settings, start = merge(defaults or {}, given), None
    if head.state and head.state.checkpoints:
        require_settings(nest(overrides))
        # A key that is left out means its stored value, so that new defaults never change a run.
        # `keep` is treated alike, since falling back to its default would delete checkpoints.
        stored = head.state.config.model_dump(mode="json", include={*CONTRACT_SECTIONS, "keep"})
        stored["chunk"] = chunk_defaults(head.state.config.chunk)
        settings = merge(stored, given, resolved=True)
    elif isinstance(init_from := given.get("init_from"), str) and init_from:
        start = _start(init_from, head)
        settings = merge(start.defaults(given), given)
    if head.state and head.state.rewound and not head.state.checkpoints:
        # A run that is rolled back to its start keeps its way of making rows, whatever the defaults are now.
        settings = merge({"data": head.state.config.data.model_dump(include={"packing", "bos"})}, settings)
    config = validate(settings, target)
    if not head.state:
        require_unused(store)
    is_open = _setting(given, "train", "seq_len") is None and not (head.state and head.state.checkpoints)
    return Target(config, store, head, given, start, own_code, own_tasks, chooses_seq_len=is_open)


def _start(init_from: str, head: Head) -> Start:
    state = head.state
    if state and state.rewound and state.origins and state.config.init_from == init_from:
        return open_origin(state.origins[0])
    return open_start(located(init_from))


def located(init_from: str) -> str:
    """Replaces a config file by its run. A Hub name is the only value that is not absolute by now."""
    run = Reference.parse(init_from).run
    is_path = run.startswith("/") or not urls.is_local(run)
    return run_of(run).url + init_from.removeprefix(run) if is_path and not is_architecture(run) else init_from


def _setting(settings: Settings, section: str, key: str) -> object:
    return found.get(key) if isinstance(found := settings.get(section), dict) else None


def run_of(target: str, overrides: Mapping[str, Any] | None = None) -> Store:
    """The store of the run that `target` names, with no checks on the rest of its config."""
    url = urls.absolute(target)
    if (written := read_config(url)) is None:
        return open_store(url)
    given = merge(written.settings, anchored(nest(overrides or {}), None))
    return open_store(given["run"] if isinstance(given.get("run"), str) else validate(given, target).run)


def anchored(settings: Settings, base: str | None) -> Settings:
    return anchor_paths(settings, lambda path: urls.absolute(path, base), urls.exists_locally)


def read_config(url: str) -> Written | None:
    """Returns None if `url` is not a config file."""
    settings = read_settings(url)
    return (
        None if settings is None else Written(settings=anchored(settings, urls.parent(url)), is_own=urls.is_local(url))
    )


def read_settings(url: str) -> Settings | None:
    named_as_config = url.lower().endswith(_CONFIG_SUFFIXES)
    if not (urls.is_local_file(url) or (named_as_config and not urls.exists_locally(url))):
        return None
    data = open_store(urls.parent(url)).read(urls.basename(url), 0, MAX_CONFIG_BYTES + 1)
    if data is None:
        raise BadInputError(f"There is no config file at {url}.", "Check the path, or write one with `milepost init`.")
    if len(data) > MAX_CONFIG_BYTES:
        raise BadInputError(f"{url} is larger than the 4 MB that a config may be.", "Give a config file or a run.")
    try:
        return parse_settings(data.decode(encoding_of(data)), url)
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise BadInputError(f"{url}, line {line}: this is not UTF-8 text.", "Save the config as UTF-8.") from None
