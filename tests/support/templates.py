"""Chat templates that each do one of the things that published ones do, and tokenizers of every family for them."""

import functools
import json

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from milepost.data.tokenizer.loading import load_tokenizer

from .formats import TEXTS, write
from .runs import DOCUMENTS

SPECIALS = ["<unk>", "<s>", "</s>", "<start>", "<end>", "<call>"]
PROMPT = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
TURNS = "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{{ '\\n' }}{% endfor %}"

TEMPLATES = {
    "turns": TURNS + PROMPT,
    "no prompt": TURNS,
    "trims": "{{ bos_token }}" + TURNS.replace("m.content", "m.content | trim") + PROMPT,
    "own system": "{% if messages[0].role != 'system' %}<start>system\nHelp.<end>{% endif %}" + TURNS + PROMPT,
    "ends the text": TURNS + "{% if add_generation_prompt %}<start>assistant\n{% else %}{{ eos_token }}{% endif %}",
    "marks": (
        "{% for m in messages %}<start>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
        "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}" + PROMPT
    ),
    "moves the system prompt": (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{{ bos_token }}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<start>"
        "{% if m == last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}<call>"
        "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    ),
    "strips earlier reasoning": (
        "{% for m in messages %}<start>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>{% endfor %}" + PROMPT
    ),
    "prompts to reason": (
        "{% for m in messages %}<start>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}"
        "</think>{% endif %}{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n<think>{% endif %}"
    ),
    "tools": (
        "{% if tools %}<start>tools\n{{ tools | tojson }}<end>{% endif %}{% for m in messages %}<start>{{ m.role }}\n"
        "{{ m.content }}{% for call in m.tool_calls %}<call>{{ call.function.name }}"
        "{{ call.function.arguments | tojson }}{% endfor %}<end>{% endfor %}" + PROMPT
    ),
}

FAMILIES = ("byte-level", "metaspace-first", "prepend", "unigram", "stripping")


@functools.cache
def definition(family):
    tokenizer = tokenizers.Tokenizer(models.Unigram() if family == "unigram" else models.BPE(unk_token="<unk>"))
    options = {"vocab_size": 500, "show_progress": False, "initial_alphabet": list(set("".join(TEXTS) + "{}<>/?!"))}
    strips = family == "stripping"
    options["special_tokens"] = [AddedToken(name, rstrip=strips, normalized=False, special=True) for name in SPECIALS]
    if family == "byte-level":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    else:
        scheme = "first" if family == "metaspace-first" else "never" if family == "prepend" else "always"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        tokenizer.normalizer = normalizers.Prepend("▁") if family == "prepend" else None
        tokenizer.decoder = decoders.Metaspace()
    trainer = (
        trainers.UnigramTrainer(unk_token="<unk>", **options) if family == "unigram" else trainers.BpeTrainer(**options)
    )
    tokenizer.train_from_iterator(DOCUMENTS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def write_tokenizer(folder, template=TEMPLATES["turns"], family="byte-level", **settings):
    settings = {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"} | settings
    write(folder, {"tokenizer.json": definition(family), "tokenizer_config.json": json.dumps(settings)})
    return load_tokenizer(str(folder))
