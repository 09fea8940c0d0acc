"""`plan --gpu` and `init --budget`. The corpus is small, and is said to be larger where a test needs that."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from huggingface_hub import constants, hf_hub_url

from milepost import api
from milepost.core.cards import CARDS, parse_prices, rentals
from milepost.core.config import Config
from milepost.core.config.loading import parse_settings
from milepost.data.corpus import parts
from milepost.runtime.planning import budget, drafts
from milepost.runtime.sweeps.scaling import Law
from milepost.storage.run.ledger import open_run
from milepost.storage.store import open_store
from support.families import config_of
from support.hub import NAME, Handler, entries, hub_serving
from support.runs import DOCUMENTS, refused, write_config, write_jsonl
from support.stages import write_chats, write_stages

LONG_RUN = {"model": {"size": "small"}, "train": {"tokens": "2B"}, "tokenizer": "bytes", "run": "run"}


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS)


@pytest.fixture
def long_run(corpus, tmp_path):
    (tmp_path / "long.yaml").write_text(json.dumps(LONG_RUN | {"data": {"train": corpus.name}}))
    return tmp_path / "long.yaml"


def corpus_of(tokens, chat_tokens=0):
    """The text then has this many tokens, and so have the conversations."""
    real = drafts.data_size

    def data_size(target, setup):
        is_chat = setup.corpus.train[0].first.holds_conversations
        return real(target, setup)._replace(part_tokens=[chat_tokens if is_chat else tokens])

    return patch.object(drafts, "data_size", data_size)


def written(config):
    return parse_settings(Path(config).read_text(), "The config")


def test_a_price_is_for_one_card_and_may_be_given_for_each_kind():
    assert rentals("H100", 8, parse_prices(["2.5"])) == [(CARDS["h100"], 8, 20)]
    offers = rentals(["all"], 2, parse_prices(["RTX 4090=0.4,a100-80gb=1", "t4=0"]))
    prices = {offer.card.name: offer.price_per_hour for offer in offers}
    assert prices == dict.fromkeys(CARDS) | {"rtx4090": 0.8, "a100": 2, "t4": 0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu h1000", "Choose the nearest of t4"),
        ("--gpu all --price 2", "One price was given for several"),
        ("--gpu h100 --price a100=1", "Add --gpu a100"),
        ("--gpu h100 --price cheap", "cannot read cheap"),
        ("--gpu h100 --price nan", "is no price"),
        ("--gpu h100 --gpus 0", "--gpus is 0"),
        ("--price 2", "for the card that --gpu names"),
    ],
)
def test_plan_refuses_bad_options(cli, long_run, tmp_path, options, message):
    assert message in refused(cli, tmp_path, "plan", long_run, *options.split())


@pytest.mark.slow
def test_plan_estimates_without_a_trainer_and_charges_for_every_card(cli, long_run, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    options = ("--gpu", "h100", "--gpus", 8, "--price", 2.5)
    with patch("milepost.runtime.trainer.client.TrainerClient", side_effect=AssertionError):
        plan = cli("plan", long_run, *options, "--json").json
    assert sorted(tmp_path.rglob("*")) == before
    [card] = plan["cards"]
    # `small` on bytes takes 0.57 GFLOP for a token, and llm.c's run of that width reaches 400 TFLOPS on an H100.
    assert plan["seconds"] == pytest.approx(2e9 * 0.57e9 / (8 * 400e12), rel=0.15)
    assert card["hours"] * 3600 == pytest.approx(sum(card["time"].values()))
    assert min(card["time"].values()) > 0
    assert plan["cost"] == pytest.approx(20 * card["hours"])
    assert plan["cost_range"][0] < plan["cost"] < plan["cost_range"][1]
    shown = cli("plan", long_run, *options, "--set", "train.max_cost=1", "--set", "hardware.price_per_hour=9").out
    assert "more than train.max_cost (1)" in shown
    assert "20.00 an hour for 8 cards, or 2.50 for each" in shown
    assert "This is an estimate" in shown


@pytest.mark.slow
def test_cards_are_compared_by_cost_then_by_hours_and_last_come_those_that_cannot(cli, long_run, tmp_path):
    prices = {"h100": 100, "l4": 0.1}
    plan = api.plan(long_run, {"hardware.precision": "fp8"}, gpu="t4,h100,rtx4090,b200,l4", price=prices)
    assert [card.gpu for card in plan.cards] == ["l4", "h100", "b200", "rtx4090", "t4"]
    assert (plan.machine.device_name, plan.cost) == ("NVIDIA L4", plan.cards[0].cost)
    assert (plan.cards[2].cost, plan.cards[-1].hours, plan.cards[-1].lacks_fp8) == (None, None, True)
    assert "1 x t4    does not fit" in cli("plan", long_run, "--gpu", "t4,h100", "--set", "model.size=xl").out
    assert "of these cards" in refused(cli, tmp_path, "plan", long_run, "--gpu", "t4", "--set", "model.size=xl")


@pytest.mark.slow
def test_a_run_that_has_begun_pays_for_the_rest_at_its_own_speed_if_that_is_known(quick, tmp_path):
    config = write_config(tmp_path, {"hardware.price_per_hour": 3})
    whole = api.plan(config, gpu="t4")
    api.train(config, stop_after_steps=10)
    rest = api.plan(config, gpu="t4")
    assert rest.seconds == pytest.approx(whole.seconds * 30 / 40)
    assert (rest.cards[0].time.preparation, rest.cards[0].price_per_hour) == (0, 3)
    assert not rest.cards[0].speed_is_measured

    _, state = open_run(open_store(str(tmp_path / "run")))
    this_machine = CARDS["t4"]._replace(device_name=state.machine.device_name)
    with patch.dict(CARDS, t4=this_machine), patch("milepost.model.training.throughput.peak_flops", return_value=1e12):
        assert api.plan(config, gpu="t4").seconds == pytest.approx(30 * state.step_seconds)


@pytest.mark.slow
def test_stages_add_up(tmp_path):
    plan = api.plan(write_stages(tmp_path), gpu="a100", price=1)
    assert [stage.name for stage in plan.stages] == ["pretrain", "longer", "chat"]
    assert plan.cost == pytest.approx(sum(stage.cost for stage in plan.stages))
    assert plan.cost_range[1] == pytest.approx(sum(stage.cost_range[1] for stage in plan.stages))


@pytest.mark.slow
@pytest.mark.parametrize(("share", "is_over"), [(0.9, True), (1.1, False)])
def test_the_limit_that_stages_share_is_compared_with_their_sum(tmp_path, share, is_over):
    config = write_stages(tmp_path, shared={"hardware.price_per_hour": 1})
    plan = api.plan(config, {"train.max_cost": share * api.plan(config, gpu="a100").cost}, gpu="a100")
    assert any("more than train.max_cost" in warning for warning in plan.warnings) == is_over


@pytest.mark.slow
def test_a_model_of_transformers_is_estimated_from_its_config(corpus, tmp_path):
    settings = config_of("gpt_neox", vocab_size=320).to_dict()
    config = write_config(tmp_path, {"model.transformers": settings, "model.vocab_size": 320})
    assert api.plan(config, gpu="l4", price=1).cost > 0


def test_the_published_law_gives_the_figures_of_its_papers():
    # Chinchilla has 70B parameters for 1.4T tokens, and four epochs are worth 3.73 of fresh text.
    assert budget.PUBLISHED_LAW.best_parameters(6 * 70e9 * 1.4e12) == pytest.approx(70e9, rel=0.03)
    assert budget.PUBLISHED_LAW.best_parameters_for_tokens(1.4e12) == pytest.approx(70e9, rel=0.03)
    assert budget.worth_of(4e9, 1e9) == pytest.approx(3.73e9, rel=0.002)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--budget 50", "one kind of card"),
        ("--budget 50 --gpu all", "one kind of card"),
        ("--budget 50 --gpu h100", "has no price"),
        ("--budget soon --gpu h100", "is no budget"),
        ("--budget 0 --gpu h100 --price 1", "is no budget"),
        ("--budget 1h --gpu h100 --tokens 1B", "Both --budget and --tokens"),
        ("--gpu h100", "are for a budget"),
        ("--budget 0.01 --gpu h100 --price 2.5 --tokenizer bytes", "is too little on 1 x h100"),
        ("--budget 99h --gpu t4 --size xl --tokenizer bytes", "does not fit"),
    ],
)
@pytest.mark.slow
def test_init_refuses_a_budget_that_it_cannot_spend(cli, corpus, tmp_path, options, message):
    assert message in refused(cli, tmp_path, "init", tmp_path / "config.yaml", "--data", corpus, *options.split())


@pytest.mark.parametrize(("amount", "gpu", "gpus"), [(50, "h100", 8), ("12h", "t4", 1)])
@pytest.mark.slow
def test_a_budget_is_nearly_spent_on_a_run_of_about_the_best_ratio(corpus, tmp_path, amount, gpu, gpus):
    options = {"gpu": gpu, "gpus": gpus, "price": 2.5}
    with corpus_of(2 * 10**10 if gpu == "h100" else 2 * 10**9):
        config = api.init(tmp_path / "config.yaml", data=corpus, tokenizer="bytes", budget=amount, **options)
        plan = api.plan(config, gpu=gpu, gpus=gpus)
    money = 50 if amount == 50 else 12 * 2.5
    assert 0.9 * money < plan.cost <= money
    # Chinchilla has 20. The next shape has half or twice that, and above a width of 1,024 also pays for longer rows.
    assert 10 < plan.tokens / plan.parameters < 50
    assert written(config)["hardware"] == {"price_per_hour": 2.5 * gpus}
    assert written(config)["train"]["max_cost"] == money
    assert "too small" not in Path(config).read_text()


@pytest.mark.slow
def test_a_small_corpus_leaves_money_unspent_and_says_so(cli, corpus, tmp_path):
    config = tmp_path / "config.yaml"
    arguments = ("init", config, "--data", corpus, "--budget", 500, "--gpu", "h100", "--price", 2.5)
    with corpus_of(10**8):
        result = cli(*arguments, "--tokenizer", "bytes")
        plan = api.plan(config, gpu="h100")
    assert "too small to use the budget" in result.err
    assert "too small to use the budget" in config.read_text()
    assert (plan.cost < 5, plan.epochs) == (True, pytest.approx(4, rel=0.02))
    assert plan.tokens / plan.parameters > 10


@pytest.mark.parametrize("chat_tokens", [500_000, 10**9])
@pytest.mark.slow
def test_the_stages_share_a_budget(corpus, tmp_path, chat_tokens):
    chats = write_chats(tmp_path / "chats.jsonl")
    with corpus_of(10**9, chat_tokens):
        options = {"data": corpus, "chat": chats, "tokenizer": "bytes", "gpu": "a100", "price": 1}
        config = api.init(tmp_path / "config.yaml", budget=5, **options)
        plan = api.plan(config, gpu="a100")
    assert 4.5 < plan.cost <= 5
    assert written(config)["train"] == {"on_divergence": "recover", "max_cost": 5}
    assert plan.stages[1].cost < 0.15 * 5
    assert ("epochs" in written(config)["stages"][1]["train"]) == (chat_tokens == 500_000)


@pytest.mark.slow
def test_a_sweep_s_law_and_tokenizer_replace_the_published_ones(corpus, tmp_path):
    # By this law, the best run has 2 tokens for each parameter.
    law = Law(2.0, 1.0, 1.0, 0.3, 1.0, 0.3, size=1e6, length=2e6)
    arm = SimpleNamespace(config=Config.model_validate(LONG_RUN | {"data": {"train": str(corpus)}}), plan=None)
    ladder = SimpleNamespace(fit=SimpleNamespace(law=law, points=[SimpleNamespace(operations=1e15)]), largest=arm)
    sweeps = "milepost.runtime.sweeps"
    options = {"data": corpus, "budget": "10h", "gpu": "h100", "sweep": "ladder"}
    with patch(f"{sweeps}.definition.open_sweep"), patch(f"{sweeps}.ranking.rank"), corpus_of(10**10):
        with patch(f"{sweeps}.ladder.ladder_of", return_value=ladder):
            config = api.init(tmp_path / "config.yaml", **options)
            with pytest.raises(api.BadInputError, match="another tokenizer"):
                api.init(tmp_path / "other.yaml", tokenizer="gpt2", **options)
        plan = api.plan(config, gpu="h100")
    assert 1 < plan.tokens / plan.parameters < 4
    assert written(config)["tokenizer"] == "bytes"
    assert "times the largest arm's compute" in Path(config).read_text()


@pytest.mark.slow
def test_three_commands_lead_from_a_data_set_on_the_hub_to_a_running_job(cli, tmp_path, monkeypatch):
    text = write_jsonl(tmp_path / "shard.jsonl", DOCUMENTS).read_bytes()
    files = {f"data/{number:03}.jsonl": text.replace(b"the ", b"the%d " % number) for number in range(300)}
    opened = set()
    reply = Handler.reply

    def counted_reply(handler, content, *arguments):
        if isinstance(content, bytes):
            opened.add(handler.path)
        reply(handler, content, *arguments)

    monkeypatch.setattr(Handler, "reply", counted_reply)
    listed = entries(files)
    monkeypatch.setattr("support.hub.entries", lambda _: listed)  # It would hash every file for each request.
    monkeypatch.setattr(parts, "WHOLE_BYTES", 2_000_000)
    monkeypatch.setattr(parts, "_PLACES", 8)
    monkeypatch.setattr(parts, "_SLICES", 8)
    config = tmp_path / "config.yaml"
    with hub_serving(files) as endpoint:
        # The client has worked both of these out from HF_ENDPOINT when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        assert hf_hub_url(NAME, "file").startswith(endpoint)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        options = ("--budget", 0.018, "--gpu", "t4", "--price", 0.5, "--tokenizer", "bytes")
        assert cli("init", config, "--data", f"hf://datasets/{NAME}", *options).code == 0
        plan = cli("plan", config, "--gpu", "t4", "--json").json
        assert plan["cost"] <= 0.018
        assert 0 < len(opened) < len(files) / 20
        assert cli("train", config, "--stop-after-steps", 1).code == 0
    assert api.status(config).step == 1
