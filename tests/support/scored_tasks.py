"""A small task of each kind, on the text of the tiny runs."""

import json

from .runs import DOCUMENTS

KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{start}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",
        "doc_to_target": " {{choices[answer]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}, {"metric": "byte_perplexity"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{start}}",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["s ", "\n"], "max_gen_toks": 10, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


def write_task(folder, kind, **changes):
    """Its data lies beside it, under a relative path."""
    rows = []
    for number, text in enumerate(DOCUMENTS[:24]):
        words, cut = text.split(), 1 + number % 7
        choices = [words[(cut + shift - number % 4) % len(words)] for shift in range(4)]
        rows.append({"text": text[:150], "start": " ".join(words[:cut]), "choices": choices, "answer": number % 4})
    folder.mkdir(parents=True, exist_ok=True)
    for split, some in {"test": rows[:17], "train": rows[4:]}.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {it: f"{it}.jsonl" for it in ("test", "train")}}}
    task = {"task": kind, "test_split": "test", "training_split": "train"} | data | KINDS[kind] | changes
    (folder / f"{kind}.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in task.items()))
    return folder / f"{kind}.yaml"
