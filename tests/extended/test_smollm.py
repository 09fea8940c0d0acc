"""A real pretrained model against transformers. It downloads SmolLM2-135M. CHECK_TEXT names a text file to use."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
import transformers

from milepost import api
from milepost.runtime.inference import load_checkpoint
from support.runs import DOCUMENTS

NAME, SEQ_LEN, SCORED_TOKENS = "HuggingFaceTB/SmolLM2-135M", 512, 4096


def test_smollm2_is_the_same_model_and_learns_new_text_through_a_kill(start, tmp_path):
    text = Path(os.environ["CHECK_TEXT"]).read_text() if "CHECK_TEXT" in os.environ else "\n\n".join(DOCUMENTS)
    (held_out := tmp_path / "held-out.txt").write_text(text[:20_000])
    (tmp_path / "train.txt").write_text(text[20_000:400_000])
    settings = {
        "run": "run",
        "init_from": NAME,
        "data": {"train": "train.txt", "validation": "held-out.txt"},
        "train": {"steps": 12, "seq_len": SEQ_LEN, "batch_tokens": 2 * SEQ_LEN},
        "chunk": {"steps": 4},
        "evaluate": {"tokens": SEQ_LEN},
        "keep": {"milestones": 0},
        "log": {"every_seconds": 0},
    }
    (config := tmp_path / "config.json").write_text(json.dumps(settings))
    killed = start("train", config)
    killed.await_log("Step 6/", seconds=3600)
    killed.signal(signal.SIGKILL, group=True)
    killed.result()
    assert start("train", tmp_path / "run").result(seconds=3600).code == 0

    first, on_cpu = f"{tmp_path}/run@0", {"device": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = torch.tensor(tokenizer(held_out.read_text()).input_ids[: SCORED_TOKENS + 1])
    rows = ids.unfold(0, SEQ_LEN + 1, SEQ_LEN)
    error = (load_checkpoint(first, on_cpu).model.logits(rows[:1]) - model(rows[:1]).logits).abs().max()
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    greedy = tokenizer.decode(model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, 5:])
    expected = float(torch.stack([model(row[None], labels=row[None]).loss for row in rows]).mean())
    before, after = (
        api.evaluate(each, held_out, tokens=len(rows) * SEQ_LEN, hardware=on_cpu).loss
        for each in (first, tmp_path / "run")
    )
    print(
        f"\nLogits differ by at most {error:.1e}. Loss {before:.6f}, in transformers {expected:.6f}, then {after:.4f}."
    )
    assert error < 1e-3
    assert api.sample(first, "The capital of France is", max_tokens=40, temperature=0, hardware=on_cpu) == greedy
    assert before == pytest.approx(expected, abs=1e-5)
    assert after < before - 0.01
