import json
import math
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from ruamel.yaml import YAML

from milepost import api
from milepost.core.errors import TrainerError
from milepost.monitoring.artifacts import describe_evaluation
from milepost.monitoring.report.history import read_run_history
from milepost.runtime.evaluation.batching import Batcher, CutShortError
from milepost.runtime.trainer.worker import Worker
from milepost.storage.store import open_store
from support.processes import Command
from support.quick import in_one_process
from support.runs import entries_of, refused, result_of, unbroken, write_config
from support.scored_tasks import KINDS, write_task

EXAMPLES = Path(__file__).parents[3] / "examples"
CODE = "def start(doc):\n    return doc['start'].upper()\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = {"tokenizer": {"vocab_size": 400}, "train.steps": 120}
    with in_one_process():
        api.train(write_config(folder := tmp_path_factory.mktemp("scored"), settings))
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("shots", [0, 2])
def test_scores_equal_those_of_the_harness_on_the_export(cli, trained, tmp_path, shots):
    kinds = [kind for kind in KINDS if not shots or kind != "rolling"]
    files = ",".join(str(write_task(tmp_path, kind)) for kind in kinds)
    trained = shutil.copytree(trained, tmp_path / "run")
    ours = cli("evaluate", trained, "--tasks", files, "--task-shots", shots, "--json").json["tasks"]
    api.export(trained, tmp_path / "exported")
    arguments = ["--model", "hf", "--model_args", "pretrained=exported", "--device", "cpu", "--num_fewshot", shots]
    arguments += ["--tasks", files, "--output_path", "results"]
    environment = {"HF_HUB_OFFLINE": "1", "DISABLE_MULTIPROC": "1"}
    assert (result := Command(["lm_eval", *arguments], tmp_path / "log", environment, tmp_path).result()).code == 0, (
        result.err
    )
    theirs = json.loads(next(tmp_path.glob("results/*/*.json")).read_text())["results"]
    for kind in kinds:
        for metric in (each["metric"] for each in KINDS[kind]["metric_list"]):
            assert ours[kind][metric] == pytest.approx(theirs[kind][f"{metric},none"], rel=1e-4), (kind, metric)
    assert ours["choice"]["acc_stderr"] == pytest.approx(theirs["choice"]["acc_stderr,none"])
    assert ours["writing"]["chrf"] > 0


def write_questions(folder, name, rows, **settings):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}}
    task |= {"test_split": "test", "doc_to_text": "q", "doc_to_target": "a", "target_delimiter": ""}
    task |= {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}]}
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))
    return folder / f"{name}.yaml"


def test_an_answer_that_merges_into_its_context_is_scored_from_the_shared_token(quick, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    out = api.export(run, tmp_path / "out").folder
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    encode = transformers.AutoTokenizer.from_pretrained(out).encode
    assert len(encode("in the")) == len(encode("in th")) == len(encode("in")) + 1

    def after_in(text):
        ids = torch.tensor(encode(text))
        return float(model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).sum().detach())

    assert len(encode("in")) == 1
    for name, answer in {"whole": "e", "part": "e class"}.items():
        found = api.evaluate(run, tasks=[write_questions(tmp_path, name, [{"q": "in th", "a": answer}] * 2)]).tasks
        assert found[name]["perplexity"] == pytest.approx(math.exp(-after_in(f"in th{answer}")), rel=1e-4)

    # The second choice leaves " th" as it is, and must pay for that token too.
    choices = {"output_type": "multiple_choice", "doc_to_choice": ["e", ","], "metric_list": [{"metric": "acc"}]}
    with patch.object(Batcher, "log_likelihoods", autospec=True, side_effect=Batcher.log_likelihoods) as asked:
        api.evaluate(run, tasks=[write_questions(tmp_path, "pick", [{"q": "in th", "a": 0}], **choices)])
    assert asked.call_args.args[1] == [(encode("in the"), 1), (encode("in th,"), 2)]


@pytest.mark.parametrize("context", ["in the", ""])
def test_an_answer_without_a_token_fails_its_task(cli, trained, tmp_path, context):
    result = cli("evaluate", trained, "--tasks", write_questions(tmp_path, "empty", [{"q": context, "a": ""}]))
    assert (result.code, "has no token to score" in result.err) == (3, True)


def test_a_checkpoint_is_scored_once_and_the_scores_are_shown_with_error_and_chance(cli, trained, tmp_path):
    run, task = shutil.copytree(trained, tmp_path / "run"), write_task(tmp_path, "choice")
    first = cli("evaluate", run, "--tasks", task, "--tasks", write_task(tmp_path, "rolling"), "--json").json
    assert (first["tasks"]["choice"]["acc_chance"], first["tasks"]["choice"]["examples"]) == (0.25, 17)
    assert first["tasks"]["rolling"]["bits_per_byte_stderr"] > 0
    with patch.object(Batcher, "log_likelihoods", side_effect=AssertionError):
        assert api.evaluate(run, tasks=[task]).tasks == {"choice": first["tasks"]["choice"]}
    assert api.evaluate(run, tasks=[task], task_examples=5).tasks["choice"]["examples"] == 5
    assert api.status(run).tasks == api.list_runs(run)[0].tasks == first["tasks"]
    api.export(run, tmp_path / "exported")
    api.report(run, tmp_path / "report.html")
    for text in (
        cli("status", run).out,
        *((tmp_path / it).read_text() for it in ("exported/README.md", "report.html")),
    ):
        assert "(chance 0.25, 17 examples)" in text
    api.delete(run, yes=True)
    assert not run.exists()


@pytest.mark.slow
def test_tasks_in_the_loop_change_no_step_and_a_later_machine_needs_only_the_store(quick, tmp_path):
    tasks = [f"tasks/{write_task(tmp_path / 'tasks', kind).name}" for kind in ("choice", "writing")]
    settings = {"evaluate.tasks": tasks, "evaluate.tasks_every_steps": 15, "evaluate.task_examples": 6}
    api.train(write_config(tmp_path, settings | {"evaluate.task_shots": 1, "chunk.steps": 4}), stop_after_steps=28)
    assert api.status(run := str(tmp_path / "run")).tasks_step == 15  # noqa: RUF018
    shutil.rmtree(tmp_path / "tasks")
    with patch("datasets.load_dataset", side_effect=AssertionError):
        status = api.train(run).status
    assert (result_of(run), status.tasks_step, api.verify(run).damaged) == (unbroken(), 40, [])
    assert read_run_history(open_store(run), "step").curves["choice/acc"].x.tolist() == [15, 30, 40]
    assert "1-shot" in describe_evaluation(run, entries_of(run)[-1].state.latest.evaluation)
    assert api.evaluate(run, tasks=[write_task(tmp_path, "choice")], task_examples=6, task_shots=1).tasks == {
        "choice": status.tasks["choice"]
    }


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dataset_kwargs": {"data_files": {"test": "absent.jsonl"}}}, "absent.jsonl"),
        ({"doc_to_text": "{{stat}}"}, "'stat' is undefined"),
        ({"doc_to_text": "{{start.__class__.__mro__}}"}, "unsafe"),
        ({"metric_list": [{"metric": "acuracy"}]}, "no metric 'acuracy'"),
        ({"dataset_kwargs": {"token": "hf_secret"}}, "copied into the store"),
        ({"include": "choice.yaml"}, "includes itself"),
    ],
)
@pytest.mark.parametrize("command", ["plan", "prepare"])
def test_a_bad_task_is_found_before_the_run_exists(cli, tmp_path, command, changes, cause):
    config = write_config(tmp_path, {"evaluate.tasks": write_task(tmp_path, "choice", **changes).name})
    assert cause in refused(cli, tmp_path, command, config)


@pytest.mark.slow
def test_a_wrong_name_gets_a_guess(cli, tmp_path):
    assert "Did you mean hellaswag" in refused(
        cli, tmp_path / "run", "plan", write_config(tmp_path, {"evaluate.tasks": "helaswag"})
    )


@pytest.mark.slow
def test_a_task_that_fails_or_crashes_the_trainer_never_fails_the_run(quick, tmp_path, caplog):
    write_task(tmp_path, "word", doc_to_target=" {{text}}")
    settings = {"evaluate.tasks": f"word.yaml, {write_task(tmp_path, 'choice').name}", "chunk.retries": 0}
    assert list(api.train(write_config(tmp_path, settings)).status.tasks) == ["choice"]
    assert "and the model's context is 32" in caplog.text

    def crashing(worker, held, command, real=Worker._evaluate):
        if command.with_tasks:
            raise TrainerError("The trainer crashed.", "Run again.")
        return real(worker, held, command)

    with patch.object(Worker, "_evaluate", crashing):
        status = api.train(write_config(tmp_path, settings, run="crashing")).status
    assert (status.state, status.tasks, result_of(status.run)) == ("complete", {}, unbroken())


def test_a_tasks_code_runs_from_ones_own_config_and_from_a_store_only_on_trust(cli, tmp_path):
    task = write_task(tmp_path, "choice")
    task.write_text(task.read_text().replace('"{{start}}"', "!function mine.start"))
    (tmp_path / "mine.py").write_text(CODE)
    assert cli("train", write_config(tmp_path, {"evaluate.tasks": task.name}), "--stop-after-steps", 5).code == 0
    (tmp_path / "mine.py").unlink()
    assert "--trust-code" in refused(cli, tmp_path / "run", "train", tmp_path / "run")
    assert "choice" in cli("train", tmp_path / "run", "--trust-code", "--json").json["tasks"]
    write_task(tmp_path, "writing", unsafe_code=True)
    assert "--trust-code" in refused(cli, tmp_path, "evaluate", tmp_path / "run", "--tasks", tmp_path / "writing.yaml")


def test_a_run_without_validation_text_is_scored_on_request_only(cli, tmp_path):
    task = write_task(tmp_path, "choice")
    config = write_config(tmp_path, {"data.validation": 0, "train.steps": 2})
    assert "data.validation is 0" in refused(cli, tmp_path, "train", config, "--set", f"evaluate.tasks={task}")
    api.train(config)
    assert list(cli("evaluate", config, "--tasks", task, "--json").json) == ["tasks"]


@pytest.mark.parametrize("network", ["factory", "transformers"])
@pytest.mark.slow
def test_batches_give_every_kind_of_network_the_answers_of_single_requests(quick, tmp_path, network):
    shutil.copy(EXAMPLES / "routed_ffn.py", tmp_path)
    models = {
        "factory": {"factory": "routed_ffn.py:build", "options": {"width": 16, "layers": 1, "heads": 2, "experts": 2}},
        "transformers": {
            "transformers": {
                "model_type": "gpt2",
                "n_embd": 16,
                "n_layer": 1,
                "n_head": 2,
                "n_positions": 32,
                "vocab_size": 320,
            },
            "vocab_size": 320,
        },
    }
    api.train(config := write_config(tmp_path, model=models[network]))
    tasks, found = [write_task(tmp_path, kind) for kind in ("word", "writing")], []
    for rows in (1, 8):
        found.append(api.evaluate(config, tasks=tasks, hardware={"micro_batch_rows": rows}, trust_code=True).tasks)
        shutil.rmtree(tmp_path / "run/scores")
    assert all(found[0][kind] == pytest.approx(found[1][kind], rel=1e-4) for kind in ("word", "writing"))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_share_the_tasks_and_find_what_one_process_finds(real_trainer, tmp_path, parallel):
    tasks = [write_task(tmp_path, kind) for kind in KINDS]
    settings = {"evaluate.tasks": tasks, "hardware.processes": 2, "hardware.parallel": parallel}
    status = api.train(write_config(tmp_path, settings)).status
    alone = api.evaluate(status.run, tasks=tasks).tasks
    assert set(status.tasks) == set(KINDS)
    assert all(status.tasks[kind] == pytest.approx(alone[kind], rel=1e-4) for kind in KINDS)


@pytest.mark.slow
def test_a_group_file_is_scored_as_the_mean_of_its_tasks(quick, trained, tmp_path):
    run, task = shutil.copytree(trained, tmp_path / "run"), write_task(tmp_path, "choice")
    inline = YAML(typ="safe").load(task)
    members = [inline | {"task": "a"}, inline | {"task": "b", "test_split": "train"}]
    group = {"group": "both", "task": members, "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    other = write_task(tmp_path / "other", "choice", task="other", test_split="train")
    found = api.evaluate(run, tasks=[tmp_path / "both.yaml", task, other]).tasks
    assert (set(found), found["both"]["examples"], found["both"]["acc_chance"]) == (
        {"both", "choice", "other"},
        37,
        0.25,
    )
    assert found["both"]["acc"] == pytest.approx((17 * found["choice"]["acc"] + 20 * found["other"]["acc"]) / 37)


def test_tasks_that_twice_outlast_the_time_limit_are_left_out(quick, tmp_path):
    config = write_config(tmp_path, {"evaluate.tasks": write_task(tmp_path, "choice").name})
    with patch.object(Batcher, "_raise_if_stopping", side_effect=CutShortError):
        assert [api.train(config).reason for _ in range(4)] == ["time_limit"] * 3 + ["complete"]


@pytest.mark.parametrize("option", [{"task_examples": 5}, {"task_shots": 0}], ids=str)
def test_an_option_for_tasks_is_refused_without_a_task(tmp_path, option):
    with pytest.raises(api.BadInputError, match="without any task"):
        api.evaluate(tmp_path, **option)
