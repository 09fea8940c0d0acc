"""What grew first, on real runs that diverge in known ways, and on curves that tiny runs do not give."""

import math
import random
import shlex

import pytest

from milepost import api
from milepost.core.config import Config
from milepost.core.records import LayerStats, StepRow
from milepost.monitoring.causes import likely_cause
from milepost.storage.run import history
from milepost.storage.run.ledger import open_run
from milepost.storage.store import open_store
from support.planted import write_planted
from support.runs import TINY

SHORT = {"train.steps": 150, "train.on_divergence": "continue"}
WARMING = {"train.schedule": {"name": "constant", "warmup_steps": 150}}
MUON = {"train.optimizer": {"name": "muon", "lr": 0.02}}


def trained(folder, settings, junk_steps=()):
    """Returns the rows of a run, with its layers, and its config."""
    api.train(write_planted(folder, junk_steps, SHORT | settings))
    return stored(folder)


def stored(folder):
    store = open_store(str(folder / "run"))
    head, state = open_run(store)
    return list(history.rows(store, history.lineage(store, head))), state.config


def without_layers(rows):
    return [row.replace(layers=None) for row in rows]


def worst_step(rows):
    return max(rows[30:], key=lambda row: row.loss or math.inf).step


@pytest.mark.parametrize("settings", [MUON, WARMING], ids=["muon", "adamw in its warm-up"])
@pytest.mark.slow
def test_junk_is_bad_data_from_any_of_its_steps_and_the_rest_of_the_run_has_no_cause(quick, tmp_path, settings):
    rows, config = trained(tmp_path, settings, range(115, 131))
    for step in (113, 115, 122, 130):
        cause = likely_cause(rows, step, config)
        assert (cause.kind, cause.onset_step) == ("data", 115)
        assert not any("less certain" in sentence for sentence in cause.evidence)
    assert {likely_cause(rows, step, config).kind for step in range(1, 100, 3)} == {"unknown"}
    blind = likely_cause(without_layers(rows), 122, config)
    assert (blind.kind, blind.onset_step) == ("data", 115)
    assert "less certain" in blind.evidence[-1]


@pytest.mark.parametrize(
    "optimizer",
    [{"name": "adamw", "lr": 3.0}, {"name": "muon", "lr": 6.0, "embedding_lr": 72.0, "head_lr": 2.2}],
    ids=["adamw", "muon"],
)
@pytest.mark.slow
def test_a_rising_rate_is_named_and_the_remedy_cures_it(cli, tmp_path, optimizer):
    rows, config = trained(tmp_path, WARMING | {"train.optimizer": optimizer, "keep.every_steps": 10})
    worst = worst_step(rows)
    assert rows[worst - 1].loss > 6
    cause = likely_cause(rows, worst, config)
    assert cause.kind == likely_cause(without_layers(rows), worst, config).kind == "rate"
    for last in range(15, 151, 5):  # A run may be stopped anywhere, and an unstable model's loss jumps too.
        assert likely_cause(rows[:last], last, config).kind != "data"
    assert any(sentence.startswith("The learning rate grew") for sentence in cause.evidence)

    run = tmp_path / "run"
    assert cli("rollback", f"{run}@{(cause.onset_step - 1) // 10 * 10}").code == 0
    assert cli("train", run, *shlex.split(cause.remedy.rpartition(": ")[2])).code == 0
    cured, _ = stored(tmp_path)
    assert len(cured) == 150
    assert max(row.loss for row in cured[-20:]) < 4


@pytest.mark.slow
def test_attention_logits_that_run_away_are_named_and_qk_norm_holds_them(quick, tmp_path):
    settings = WARMING | {"train.optimizer.lr": 0.4}
    rows, config = trained(tmp_path / "without", settings | {"model.qk_norm": False})
    cause = likely_cause(rows, 150, config)
    assert cause.kind == "logits"
    assert any(sentence.startswith("In block 0, the largest attention logit grew") for sentence in cause.evidence)
    assert "model.qk_norm: true" in cause.remedy
    rows, config = trained(tmp_path / "with", settings)
    assert likely_cause(rows, 150, config).kind != "logits"


CONFIG = Config.model_validate(TINY | {"model": TINY["model"] | {"vocab_size": 32_768}})
FIRST = 50_000


def long_run(excess, *, output_logit=lambda _: 20.0, gradient=lambda _: 0.3):
    """1,100 steps late in a large run, whose loss is 2.5 plus `excess` of the steps since the first."""
    chance = random.Random(0)
    rows = []
    for number in range(1100):
        steady = dict.fromkeys(("weight_norm", "grad_norm", "update_norm", "activation_rms"), (1.0,))
        layers = LayerStats(
            step=FIRST + number,
            names=("block 0",),
            max_attention_logit=(5000.0,),  # As in some pretrained models, it is large and stays so.
            max_output_logit=output_logit(number),
            **steady,
        )
        loss = 2.5 + chance.gauss(0, 0.02) + excess(number)
        row = StepRow.model_construct(
            step=FIRST + number,
            loss=loss if math.isfinite(loss) else None,
            lr=0.02,
            grad_norm=gradient(number),
            seq_len=8,
            targets=8,
            skipped=None,
            layers=None if number % 100 else layers,
        )
        rows.append(row)
    return rows


def verdict(rows, number):
    cause = likely_cause(rows, FIRST + number, CONFIG)
    return cause.kind, cause.onset_step and cause.onset_step - FIRST


def creeping(number):
    return max(0, number - 900) / 200


def test_a_steady_run_has_no_cause_and_no_remedy():
    cause = likely_cause(long_run(lambda _: 0), FIRST + 1000, CONFIG)
    assert (cause.kind, cause.onset_step, cause.remedy) == ("unknown", None, "")


def test_junk_is_found_after_an_earlier_change_to_harder_text():
    assert verdict(long_run(lambda number: 0.5 * (number >= 300) + (980 <= number < 990)), 985) == ("data", 980)


def test_a_loss_that_is_not_finite_is_the_batchs_fault_only_if_it_comes_back():
    assert verdict(long_run(lambda number: math.inf if number == 1000 else 0), 1000) == ("data", 1000)
    assert verdict(long_run(lambda number: math.inf if number >= 1000 else 0), 1000) == ("unknown", 1000)


def test_a_jump_that_the_gradient_announces_is_not_blamed_on_the_data():
    rows = long_run(lambda number: number >= 1000, gradient=lambda number: 0.3 * 2 ** min(5, max(0, number - 995)))
    assert verdict(rows, 1000) == ("rate", 1000)


def test_a_creeping_loss_is_put_down_to_output_logits_only_if_they_grew():
    assert verdict(long_run(creeping), 1000)[0] == "unknown"
    cause = likely_cause(long_run(creeping, output_logit=lambda n: 20 + max(0, n - 500)), FIRST + 1000, CONFIG)
    assert cause.kind == "logits"
    assert cause.evidence[0] == "The largest output logit grew from 20 to 420 between steps 50,500 and 50,900."
    assert "model.logit_softcap" in cause.remedy


def test_the_jump_after_repeated_text_points_at_that_text():
    cause = likely_cause(long_run(lambda number: -2.4 * (950 <= number < 1000)), FIRST + 1000, CONFIG)
    assert cause.kind == "data"
    assert any(sentence.startswith("From step 50,950 the loss had been far below") for sentence in cause.evidence)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 12])
@pytest.mark.parametrize("excess", [lambda _: math.inf, lambda number: number**2, lambda number: 9 * (number % 2)])
def test_a_few_odd_rows_are_never_bad_data(count, excess):
    rows = long_run(excess)[:count]
    assert "data" not in {verdict(rows, number)[0] for number in range(-1, count + 2)}
