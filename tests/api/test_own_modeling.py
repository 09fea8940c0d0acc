"""Exports that carry Milepost's own modelling file, as transformers loads them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from milepost import api
from milepost.runtime.inference import load_checkpoint
from support.families import continuing
from support.quick import in_one_process
from support.runs import FAST, write_config

IDS = torch.arange(48).view(2, 24) * 7 % 250 + 1
CLOSE = {"atol": 2e-5, "rtol": 1e-5}


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


@pytest.fixture(scope="module", autouse=True)
def modules_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    with in_one_process():
        api.train(write_config(folder, FAST | {"train.optimizer.head_lr": 0.03}))
    api.export(folder / "run", folder / "out")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return load(folder / "out")


@pytest.mark.parametrize(
    "options",
    [
        {"model.short_conv": True, "model.qk_norm": False, "model.rope_scaling": {"factor": 8}},
        {"model.value_embeddings": True, "model.tie_embeddings": True, "model.head_dim": 8},
        FAST | {"tokenizer": {"vocab_size": 400}},
    ],
    ids=["conv", "values", "both"],
)
@pytest.mark.slow
def test_an_export_gives_our_logits_and_ids(quick, tmp_path, options):
    api.train(write_config(tmp_path, options | {"train.steps": 10}))
    out = api.export(tmp_path / "run", tmp_path / "out").folder
    ours, (theirs, loading) = load_checkpoint(str(tmp_path / "run")), load(out, output_loading_info=True)
    assert not any(loading.values())
    size = options.get("tokenizer", {"vocab_size": 257})["vocab_size"]
    torch.testing.assert_close(theirs(IDS).logits, ours.model.logits(IDS)[..., :size], **CLOSE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    assert tokenizer("Naïve  text\n").input_ids == ours.tokenizer.encode(["Naïve  text\n"])[0].tolist()
    assert "trust_remote_code=True" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["greedy", "beams", "lookup"]
)
def test_its_cache_changes_no_token(model, search):
    prompt, options = IDS[:1, :4].repeat(1, 2), {"max_new_tokens": 12, "do_sample": False}
    expected = model.generate(prompt, use_cache=False, num_beams=search.get("num_beams", 1), **options)
    assert model.generate(prompt, **options, **search).equal(expected)


@pytest.mark.parametrize("prompt", [1, 5])
def test_its_cache_gives_the_logits_of_a_full_pass(model, prompt):
    done = model.generate(IDS[:1, :prompt], max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    expected = model(done.sequences[:, :-1]).logits[:, prompt - 1 :]
    torch.testing.assert_close(torch.stack(done.logits, dim=1), expected, **CLOSE)


def test_padding_and_packed_neighbours_change_no_logit(model):
    alone, is_text = model(IDS[:, 5:]).logits, (torch.arange(24) >= 5).expand(2, -1)
    torch.testing.assert_close(model(IDS, attention_mask=is_text.long()).logits[:, 5:], alone, **CLOSE)
    positions = torch.cat([torch.arange(5), torch.arange(19)]).expand(2, -1)
    torch.testing.assert_close(model(IDS, position_ids=positions, use_cache=False).logits[:, 5:], alone, **CLOSE)


@pytest.mark.parametrize("cached", [0, 9])
def test_padding_between_two_turns_changes_no_logit(model, cached):
    mask = torch.ones_like(IDS)
    mask[0, 9:12] = mask[1, 7:8] = 0
    positions, cache = mask.cumsum(-1) - 1, transformers.DynamicCache(config=model.config)
    logits = [
        model(IDS[:, start:end], mask[:, :end], positions[:, start:end], cache).logits
        for start, end in ((0, cached), (cached, 24))
        if end
    ]
    for ids, is_text, found in zip(IDS, mask.bool(), torch.cat(logits, dim=1), strict=True):
        torch.testing.assert_close(found[is_text], model(ids[None, is_text]).logits[0], **CLOSE)


def test_what_the_convolution_would_get_wrong_is_refused(model):
    with pytest.raises(ValueError, match="static cache"):
        model.generate(IDS, max_new_tokens=3, cache_implementation="static", disable_compile=True)
    with pytest.raises(ValueError, match="2D attention_mask"):
        model(IDS, attention_mask=torch.ones(2, 1, 24, 24, dtype=torch.bool).tril())


def test_value_embeddings_alone_work_with_a_static_cache(quick, tmp_path):
    api.train(write_config(tmp_path, {"model.value_embeddings": True}))
    model = load(api.export(tmp_path / "run", tmp_path / "out").folder)
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(IDS, cache_implementation="static", disable_compile=True, **options)
    torch.testing.assert_close(found.logits, model.generate(IDS, **options).logits, **CLOSE)


def test_its_vocabulary_can_grow(folder, model, tmp_path):
    (grown := load(folder / "out")).resize_token_embeddings(size := model.config.vocab_size + 3)
    grown.save_pretrained(tmp_path)
    logits = load(tmp_path)(torch.cat([IDS, torch.full((2, 1), size - 1)], dim=1)).logits
    torch.testing.assert_close(logits[:, :-1, :-3], model(IDS).logits, **CLOSE)


@pytest.mark.slow
def test_a_checkpoint_of_transformers_trainer_is_imported_with_its_moments(cli, folder, tmp_path):
    pytest.importorskip("accelerate")
    options = {"max_steps": 2, "weight_decay": 0.1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path / "theirs", **options)
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    (trainer := transformers.Trainer(load(folder / "out"), arguments, train_dataset=rows)).train()
    (config := write_config(tmp_path)).write_text(json.dumps(json.loads(config.read_text()) | {"model": {}}))
    result = cli("import", tmp_path / "theirs/checkpoint-2", config)
    assert "and 5 other weights had more weight decay" in result.err
    assert load_checkpoint(str(config)).opened.run.config.train.optimizer.decay == ("embedding", "head", "matrices")
    expected = trainer.optimizer.state[trainer.model.model.layers[1].ffn_conv.weight]["exp_avg"]
    stored = {name: it for file in (tmp_path / "run").rglob("*.safetensors") for name, it in load_file(file).items()}
    assert stored["blocks.1.ffn_conv.weight.exp_avg"].equal(expected)


def test_it_can_be_trained_and_saved_in_transformers(folder, tmp_path):
    model = load(folder / "out").train()
    model(IDS, labels=IDS).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    assert load(tmp_path / "saved")(IDS).logits.equal(model.eval()(IDS).logits)


def test_init_from_reads_it_back_without_running_its_code(quick, folder, model, tmp_path):
    api.train(config := continuing(tmp_path, folder / "out", {"keep.milestones": 0}), stop_after_steps=1)
    first = load_checkpoint(f"{tmp_path}/run@0").model
    assert (first.config.model.transformers, first.config.model.short_conv) == (None, True)
    torch.testing.assert_close(first.logits(IDS), model(IDS).logits, **CLOSE)
    again = load(api.export(config, tmp_path / "again").folder)
    torch.testing.assert_close(again(IDS).logits, load_checkpoint(str(config)).model.logits(IDS), **CLOSE)


@pytest.mark.parametrize("option", FAST)
def test_an_option_cannot_be_added_to_trained_weights(cli, tmp_path, option):
    api.train(config := write_config(tmp_path), stop_after_steps=1)
    later = write_config(tmp_path / "later", {option: True, "init_from": f"{tmp_path}/run@1"})
    for result in (cli("train", later), cli("train", config, "--set", f"{option}=true")):
        assert (result.code, option in result.err) == (2, True)
