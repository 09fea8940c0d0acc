"""Turns a config and the values to vary into a sweep's arms, or adds values to a sweep that exists."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ...core.config import Config
from ...core.config.contract import flatten
from ...core.config.loading import Settings, merge, nest
from ...core.errors import BadInputError
from ...storage.run.layout import ARMS, DATA, SWEEP
from ...storage.run.ledger import read_head, read_unchecked_head, require_unused
from ...storage.store import Store, digest_of, urls
from ...storage.store.folder import PARTIAL
from ...storage.sweeps import ArmDefinition, Definition, Values, arm_store, latest_definition, publish_definition
from ..setup.request import Written
from ..setup.target import Target, anchored, open_target, read_config, read_settings, run_of

MOST_ARMS = 1000
MACHINE_SECTIONS = ("hardware", "chunk", "log")
"""These may differ from one machine of a sweep to the next."""

_LONGEST_NAME = 80
_OPEN_VALUES = (None, "auto")  # A run stores what such a value came to.


class Sweep(NamedTuple):
    store: Store
    definition: Definition
    machine: Settings
    """This caller's settings for `MACHINE_SECTIONS`."""
    is_own: bool
    """Its config is a file on this machine that names code, which may then run."""

    @property
    def draft_url(self) -> str:
        return f"{self.store.url}/{ARMS}/.unused"

    def written_for(self, arm: Values, run: str, stored: Config | None) -> Written:
        """An arm's own settings come from the store, so code that they name is nobody's own."""
        settings = self.settings_of(arm, run)
        if stored:  # The sweep may have been copied since, and an arm's `data.store` never changes.
            settings = merge(settings, {"data": {"store": stored.data.store}})
        return Written(settings=settings, is_own=self.is_own and not _names_code(nest(arm)))

    def settings_of(self, arm: Values, run: str) -> Settings:
        shared = {"data": {"store": f"{self.store.url}/{DATA}"}}
        if self.definition.scores_all_text:
            shared["evaluate"] = {"tokens": "all"}
        return merge(merge(merge(shared, self.definition.base), self.machine), nest(arm)) | {"run": run}

    def draft(self, arm: Values, overrides: Mapping[str, Any]) -> Target:
        """Checks an arm's config at a place where no run ever is."""
        written = Written(settings=self.settings_of(arm, self.draft_url), is_own=False)
        return open_target(self.draft_url, overrides, written=written)

    def overrides_of(self, arm: Values) -> Settings:
        """An arm that exists has the rest in its own ledger."""
        own = {key: value for key, value in nest(arm).items() if key in MACHINE_SECTIONS}
        return merge(self.machine, own)


def open_sweep(target: str, overrides: Mapping[str, Any] = {}) -> Sweep:
    store = run_of(target, overrides)
    if not (definition := latest_definition(store)):
        raise BadInputError(f"There is no sweep at {store.url}.", "Start one: milepost sweep CONFIG --vary KEY=A,B")
    return Sweep(store, definition, {}, is_own=False)


def define(
    target: str,
    overrides: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    named: Mapping[str, Values],
    halve_at: Sequence[int],
    remove: Sequence[str] = (),
) -> Sweep:
    """Every new arm's config is checked before anything is written."""
    given, written = anchored(nest(overrides), None), read_config(urls.absolute(target))
    if not written and "run" in given:
        raise BadInputError("`run` cannot be set on a sweep or a run.", "Start a new sweep from a config file.")
    store = run_of(target, overrides)
    is_own = bool(written and written.is_own and _names_code(written.settings) and not _names_code(given))
    given = merge(written.settings, given) if written else given
    machine = {key: value or {} for key, value in given.items() if key in MACHINE_SECTIONS}
    rest = _as_stored({key: value for key, value in given.items() if key not in (*MACHINE_SECTIONS, "run")})
    while True:
        if stored := latest_definition(store):
            _require_same_base(store, stored, rest, is_whole=bool(written))
        elif not written and not read_head(store).state:
            open_sweep(target)
        else:
            _require_room(store, bool(vary or named))
        before = _without(stored or Definition(base=rest | _as_stored(machine)), remove)
        sweep = Sweep(store, _widened(before, vary, named, halve_at), machine, is_own)
        if sweep.definition == stored:
            return sweep
        definition = sweep.definition.replace(number=stored.number + 1 if stored else 0, arms=_arms(sweep, before))
        if not stored:  # Later arms must be scored as the first ones were.
            tokenizers = {_config_of(sweep, arm.settings, arm.name).tokenizer for arm in definition.arms}
            definition = definition.replace(scores_all_text=len(tokenizers) > 1)
        if publish_definition(store, definition):
            return sweep._replace(definition=definition)


def read_arms(path: str) -> dict[str, Values]:
    """Reads a file that gives each arm's name its settings. Paths in it start at its own folder."""
    url = urls.absolute(path)
    if (arms := read_settings(url)) is None:
        raise BadInputError(f"There is no file at {url}.", "Give --arms a YAML file.")
    for name, settings in arms.items():
        if not isinstance(settings, dict | None) or not all(isinstance(key, str) for key in settings or {}):
            raise BadInputError(
                f"{path}: the arm {name!r} has no settings.", "Write it as `wide: {model.hidden: 256}`."
            )
    return {str(name): _dotted(settings or {}, urls.parent(url)) for name, settings in arms.items()}


def _names_code(settings: Settings) -> bool:
    return any(key in ("model.factory", "evaluate.tasks") for key, _ in flatten(settings))


def _dotted(settings: Mapping[str, Any], base: str | None = None) -> Values:
    return dict(flatten(_as_stored(anchored(nest(settings), base))))


def _as_stored(settings: Any) -> Any:
    return json.loads(json.dumps(settings, default=str))


def _require_room(store: Store, has_arms: bool) -> None:
    if read_head(store).state:
        raise BadInputError(
            f"{store.url} is a run already.", "Give the sweep's config a place of its own: --set run=PLACE"
        )
    if not has_arms:
        raise BadInputError(
            "A sweep needs something to vary.", "Add --vary train.batch_tokens=8192,16384, or --arms FILE."
        )
    try:
        if set(store.names()) - {f"{SWEEP}/", f"{PARTIAL}/"}:  # A kill may have left these two.
            require_unused(store)
    except BadInputError:
        if not latest_definition(store):  # Another machine may just have made it.
            raise


def _require_same_base(store: Store, stored: Definition, given: Settings, *, is_whole: bool) -> None:
    old = dict(flatten({key: value for key, value in stored.base.items() if key not in MACHINE_SECTIONS}))
    new = dict(flatten(given))
    if changed := [key for key in (old | new if is_whole else new) if old.get(key) != new.get(key)]:
        raise BadInputError(
            f"The sweep at {store.url} was started with other settings: {', '.join(changed)}.",
            f"Go on with `milepost sweep {store.url}`, add the change with --vary, or start anew with --set run=PLACE.",
        )


def _without(definition: Definition, names: Sequence[str]) -> Definition:
    """The runs of those arms stay in the store."""
    known = {arm.name: arm for arm in (*definition.arms, *definition.removed)}
    if unknown := [name for name in names if name not in known]:
        raise BadInputError(f"The sweep has no arm {unknown[0]!r}.", "Give a name from its table.")
    removed = tuple(arm for arm in definition.arms if arm.name in names)
    arms = tuple(arm for arm in definition.arms if arm not in removed)
    return definition.replace(arms=arms, removed=definition.removed + removed)


def _widened(
    before: Definition, vary: Mapping[str, Sequence[Any]], named: Mapping[str, Values], halve_at: Sequence[int]
) -> Definition:
    grid = dict(before.grid)
    for key, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise BadInputError(f"{key} has no list of values.", f"Write it as --vary {key}=A,B.")
        anchors = (_value_of(anchored(nest({key: value}), None), key) for value in values)
        grid[key] = list(
            {json.dumps(it, sort_keys=True): it for it in (*grid.get(key, ()), *_as_stored(list(anchors)))}.values()
        )
    named = {name: _dotted(settings) for name, settings in named.items()}
    if redefined := [name for name, settings in named.items() if before.named.get(name, settings) != settings]:
        raise BadInputError(f"The arm {redefined[0]!r} exists, with other settings.", "Give the new one another name.")
    steps = tuple(sorted(set(halve_at)))
    if steps and steps[0] < 1:
        raise BadInputError(f"A sweep cannot be halved at step {steps[0]}.", "Give positive steps.")
    if steps and before.arms and steps != before.halve_at:
        raise BadInputError("The steps of a halving are fixed when a sweep starts.", "Leave --halve-at out.")
    after = before.replace(grid=grid, named=before.named | named, halve_at=steps or before.halve_at)
    if (count := math.prod(map(len, grid.values())) * max(1, len(after.named))) > MOST_ARMS:
        raise BadInputError(f"That makes {count:,} arms, and a sweep has at most {MOST_ARMS:,}.", "Vary fewer values.")
    return after


def _value_of(settings: Any, key: str) -> Any:
    for name in key.split("."):
        settings = settings[name]
    return settings


def _combinations(definition: Definition) -> Iterator[tuple[str, Values]]:
    leaves = [key.rpartition(".")[2] for key in definition.grid]
    labels = [leaf if leaves.count(leaf) == 1 else key for key, leaf in zip(definition.grid, leaves, strict=True)]
    for name, settings in (definition.named or {"": {}}).items():
        if clash := next((key for key in definition.grid if key in settings), None):
            raise BadInputError(f"The arm {name!r} sets {clash}, which is also varied.", "Give it in one place.")
        for values in itertools.product(*definition.grid.values()):
            shown = (f"{label}={urls.basename(str(value))}" for label, value in zip(labels, values, strict=True))
            title = re.sub(r"[^\w.,=+-]+", "_", ",".join(filter(None, [name, *shown]))).strip("._")
            title = re.sub(r"(?i)\.(json|ya?ml)$", r"_\1", title[:_LONGEST_NAME])  # That would be a config file's name.
            yield title or "arm", settings | dict(zip(definition.grid, values, strict=True))


def _arms(sweep: Sweep, before: Definition) -> tuple[ArmDefinition, ...]:
    """Adds an arm for each combination that `before` lacks, unless an arm with that very config exists.

    The earlier combinations are not compared again, since the defaults may have changed since they got their arms.
    """
    arms = {arm.name: arm for arm in (*before.arms, *before.removed)}
    earlier = [settings for _, settings in _combinations(before)] if arms else []
    twins = _Twins(sweep._replace(machine={}))
    for name, settings in _combinations(sweep.definition):
        if settings in earlier:
            continue
        _require_rankable(sweep, settings, name)
        if twin := twins.find(settings, name, list(arms.values())):
            arms[twin.name] = twin.replace(settings=twin.settings | settings)
            continue
        is_taken = any(other.lower() == name.lower() for other in arms)
        own_name = f"{name}-{twins.digest(settings, name)[:6]}" if is_taken else name
        arms[own_name] = ArmDefinition(name=own_name, settings=settings)
    removed = {arm.name for arm in before.removed}
    return tuple(arm for arm in arms.values() if arm.name not in removed)


def _require_rankable(sweep: Sweep, settings: Values, name: str) -> None:
    if "run" in nest(settings):
        raise BadInputError("An arm cannot set `run`.", "Leave it out: each arm is kept inside the sweep.")
    config = _config_of(sweep, settings, name)
    every = config.evaluate.every_steps
    if not config.data.validation or (every and any(step % every for step in sweep.definition.halve_at)):
        raise BadInputError(
            f"The arm {name} would have no validation loss to be ranked by.",
            "Give it validation text, and halve only at multiples of evaluate.every_steps.",
        )


class _Twins:
    """Finds the arm that a combination would repeat, as when a new key gives an arm the value that it had by default.

    That default is read from the arm's ledger, since it may not be today's. Each config is worked out only once.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._digests: dict[str, str] = {}
        self._defaults: dict[str, tuple[Values, Values]] = {}

    def digest(self, settings: Values, name: str) -> str:
        if (key := repr(settings)) not in self._digests:
            self._digests[key] = digest_of(_flat(_config_of(self._sweep, settings, name)))
        return self._digests[key]

    def find(self, settings: Values, name: str, arms: Sequence[ArmDefinition]) -> ArmDefinition | None:
        wanted = self.digest(settings, name)
        for arm in arms:
            with suppress(BadInputError):  # An arm whose config is no longer valid is nobody's twin.
                for defaults in self._defaults_of(arm):
                    named = {key: value for key, value in defaults.items() if key in settings}
                    if self.digest(named | arm.settings, arm.name) == wanted:
                        return arm
        return None

    def _defaults_of(self, arm: ArmDefinition) -> tuple[Values, Values]:
        """Gives the stored values that differ from today's: all of them, and those that today's do not leave open."""
        if arm.name not in self._defaults:
            state = read_unchecked_head(arm_store(self._sweep.store, arm)).state
            stored = _flat(state.config) if state else {}
            today = _flat(_config_of(self._sweep, arm.settings, arm.name)) if state else {}
            differing = {key: value for key, value in stored.items() if value != today.get(key)}
            settled = {key: value for key, value in differing.items() if today.get(key) not in _OPEN_VALUES}
            self._defaults[arm.name] = (differing, settled)
        return self._defaults[arm.name]


def _config_of(sweep: Sweep, settings: Values, name: str) -> Config:
    try:
        return sweep.draft(settings, {}).config
    except BadInputError as error:
        raise BadInputError(error.cause.replace(sweep.draft_url, f"The arm {name}"), error.remedy) from None


def _flat(config: Config) -> Values:
    """Gives every setting but those that say where the run is."""
    return dict(flatten(config.model_dump(mode="json", exclude={"run": True, "data": {"store"}})))
