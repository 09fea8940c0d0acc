"""Small tokenizers of each kind, trained by their own libraries."""

import functools
import io

import sentencepiece
import tokenizers

from .runs import DOCUMENTS

MARKED_WORDS = ["किताबें", "विद्यालय", "தமிழ்நாடு", "বাংলাদেশ", "తెలుగు", "สวัสดี", "كَتَبَ", "שָׁלוֹם", "tie\u0302\u0301ng"]
"""Each has combining marks between its letters."""


def byte_level(special_tokens=("<|endoftext|>",)):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(DOCUMENTS, vocab_size=400, special_tokens=list(special_tokens), show_progress=False)
    return tokenizers.Tokenizer.from_str(tokenizer.to_str())


@functools.cache
def sentencepiece_model(kind="bpe"):
    """With Llama's settings: a space is put in front, and white space and unknown bytes are kept."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(DOCUMENTS).split("\n")),
        model_writer=(model := io.BytesIO()),
        model_type=kind,
        vocab_size=500,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()
