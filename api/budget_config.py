"""The part of `init` that spends a budget: it reads the options, and puts the choice and its reasons into words.

runtime/planning/budget.py makes the choice. It needs torch, so it is imported only once a budget is given.
"""

import os
import textwrap
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.cards import Prices, rentals
from ..core.config import Data
from ..core.config.loading import Settings, validate
from ..core.errors import BadInputError
from ..core.presets import SIZES
from ..core.text import format_cost, format_count, format_duration
from .training import Path

if TYPE_CHECKING:
    from ..runtime.planning.budget import Budget, Choice
    from ..runtime.sweeps.ladder import Ladder

_COMMENT_WIDTH = 120
# Below this share of the budget, the config says why the rest is not spent.
_NEARLY_ALL = 0.9


class Spending(NamedTuple):
    budget: "Budget"
    ladder: "Ladder | None"
    """The sweep whose law decides, if there is one."""

    def with_tokenizer(self, settings: Settings) -> Settings:
        """A sweep's law holds only for its own tokenizer."""
        if not self.ladder:
            return settings
        arm = self.ladder.largest.config
        if settings.get("tokenizer", arm.tokenizer) != arm.tokenizer:
            raise BadInputError(
                "The sweep has another tokenizer, and its law holds for that.", "Leave --tokenizer out."
            )
        return settings | {"tokenizer": arm.model_dump(mode="json")["tokenizer"]}


class BudgetFields(NamedTuple):
    fields: dict[str, str]
    """For the templates of first_config.py."""
    model: Settings
    explanation: list[str]


def open_budget(
    budget: float | str | None,
    gpu: str | None,
    gpus: int | None,
    price: Prices,
    sweep: Path | None,
    *,
    given_length: str | None,
) -> Spending | None:
    """Checks the options of a budget, and returns None if there is none. `given_length` is a unit, such as `steps`."""
    if budget is None:
        if any(option is not None for option in (gpu, gpus, price, sweep)):
            raise BadInputError(
                "--gpu, --gpus, --price and --sweep are for a budget.", "Add one, as in --budget 50 or --budget 12h."
            )
        return None
    if given_length:
        raise BadInputError(f"Both --budget and --{given_length} set the length.", "Give one or the other.")
    offers = rentals(gpu, 1 if gpus is None else gpus, price) if gpu else []
    if len(offers) != 1:
        raise BadInputError(
            "A budget is spent on one kind of card.",
            "Name it, as in --gpu h100. `milepost plan CONFIG --gpu all` compares the cards for a config.",
        )

    from ..runtime.planning.budget import parse_budget
    from ..runtime.sweeps.definition import open_sweep
    from ..runtime.sweeps.ladder import ladder_of
    from ..runtime.sweeps.ranking import rank

    parsed = parse_budget(budget, offers[0])
    return Spending(parsed, ladder_of(rank(open_sweep(os.fspath(sweep)))) if sweep else None)


def budget_fields(
    spending: Spending, settings: Settings, conversations: Data | None, *, size: str | None, fast: bool
) -> BudgetFields:
    """Makes the choice for the data and the tokenizer in `settings`. With a `size`, only the length is chosen."""
    from ..runtime.planning.budget import CHAT_EPOCHS, PUBLISHED_LAW, choose
    from ..runtime.planning.rentals import HOUR_SECONDS

    budget, ladder = spending
    model: dict[str, Any] = {"short_conv": fast, "value_embeddings": fast}
    if size:
        model["size"] = size
    stages = [{"name": "pretrain", "data": settings["data"]}]
    if conversations:
        stages.append({"name": "chat", "data": {"train": [source.path for source in conversations.train]}})
    shared = {key: value for key, value in settings.items() if key == "tokenizer"}
    choice = choose(budget, shared | {"model": model, "stages": stages}, ladder.fit.law if ladder else PUBLISHED_LAW)

    explanation = [*_explain(choice, budget, is_size_given=bool(size)), *_explain_law(choice, ladder, settings)]
    comment = [line for sentence in explanation for line in textwrap.wrap(sentence, _COMMENT_WIDTH - len("# "))]
    fields = {
        "explanation": "".join(f"# {line}\n" for line in comment) + "#\n",
        "unit": "tokens",
        "length": format_count(choice.pretrain.tokens),
        "batch": str(choice.pretrain.batch_tokens),
        "pretrain_more": f"      batch_tokens: {choice.pretrain.batch_tokens}  # in each step, over all devices\n",
    }
    name = next((name for name, shape in SIZES.items() if shape == choice.shape), None)
    if name:
        fields["shape"] = f"  size: {name}  # nano, micro, small, base, large or xl\n"
    else:
        numbers = "".join(f"  {key}: {value}\n" for key, value in choice.shape._asdict().items())
        fields["shape"] = f"  # This shape lies between the named sizes.\n{numbers}"
    if choice.chat:
        length = f"tokens: {format_count(choice.chat.tokens)}"
        if choice.chat.is_limited_by_corpus:
            length = f"epochs: {CHAT_EPOCHS}"
        fields["chat_train"] = f"      {length}\n      batch_tokens: {choice.chat.batch_tokens}\n"
    price = budget.rental.price_per_hour
    if price is not None:
        fields["hardware"] = (
            f"hardware:\n  price_per_hour: {price:.10g}  # of the whole machine, with {budget.rental}\n"
        )
    if price:
        max_cost = price * budget.seconds / HOUR_SECONDS
        fields["limit"] = f"  max_cost: {max_cost:.10g}  # a run that would cost more shortens itself\n"
        fields["shared_limit"] = f"  max_cost: {max_cost:.10g}  # of all stages, which shorten themselves to fit\n"
    return BudgetFields(fields, choice.shape._asdict(), explanation)


def _explain(choice: "Choice", budget: "Budget", *, is_size_given: bool) -> list[str]:
    pretrain = choice.pretrain
    epochs = pretrain.tokens / pretrain.corpus_tokens
    used = f"{epochs:.2g} times" if epochs >= 1 else f"{100 * epochs:.2g}% of"
    sentences = [
        f"For a budget of {budget.text} on {budget.rental}: {format_count(pretrain.step.parameters)} parameters "
        f"and {format_count(pretrain.tokens)} tokens, in batches of {pretrain.batch_tokens:,}.",
        f"That is {pretrain.tokens / pretrain.step.parameters:.3g} tokens for each parameter, "
        f"and {used} the corpus, which has about {format_count(pretrain.corpus_tokens)} tokens.",
        f"By an estimate it takes {_describe_time(choice.seconds, budget)}, with start-ups, saves and preemptions.",
    ]
    if choice.chat:
        sentences.append(
            f"Of that, the chat stage takes {_describe_time(choice.chat.seconds, budget)}, "
            f"for {format_count(choice.chat.tokens)} tokens."
        )
    if pretrain.is_limited_by_corpus and choice.seconds < _NEARLY_ALL * budget.seconds:
        larger = "" if is_size_given else ", or a larger model,"
        sentences.append(
            f"The corpus is too small to use the budget, so this spends less. More passes{larger} would mostly "
            "memorise it. Add text to spend the rest."
        )
    if is_size_given:
        sentences.append("The size is the one that was asked for. Without --size, it is chosen too.")
    return sentences


def _describe_time(seconds: float, budget: "Budget") -> str:
    cost = budget.cost_of(seconds)
    return format_duration(seconds) + ("" if cost is None else f" and costs {format_cost(cost)}")


def _explain_law(choice: "Choice", ladder: "Ladder | None", settings: Settings) -> list[str]:
    from ..runtime.sweeps.ladder import RunSize, cautions

    if not ladder:
        return ["The scaling law is that of Muennighoff et al. (2023), for web text. --sweep uses one of your own."]
    sentences = [f"The sweep's scaling law expects a loss of about {choice.loss:.3f}: loss = {ladder.fit.law}."]
    if validate(settings | {"train": {"steps": 1}}, "The options").data.train != ladder.largest.config.data.train:
        sentences.append("The sweep trained on other data, and that loss is for its data.")
    return [*sentences, *cautions(ladder, RunSize(choice.parameters, choice.pretrain.tokens, []))]
