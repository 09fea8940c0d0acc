"""Byte-level tokenizers of our own: plain bytes, or a BPE trained on a sample of the corpus."""

import heapq
from collections.abc import Callable, Iterable, Iterator

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ..corpus.documents import Conversation, Passage
from ..corpus.files import CorpusFile
from ..corpus.reading import read_file, skip_counter_for
from .engines import BYTE_LETTERS
from .tokenizer import END_OF_TEXT, Tokenizer, TokenizerRecord

SAMPLE_CHARACTERS = 32_000_000
_SAMPLE_FILES = 4000
_LONGEST_WORD = 256  # training is quadratic in a word's length


def bytes_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""
    tokenizer = _byte_level(models.BPE({letter: byte for byte, letter in enumerate(BYTE_LETTERS)}, []))
    tokenizer.add_special_tokens([END_OF_TEXT])
    return Tokenizer(TokenizerRecord(kind="bytes", definition=tokenizer.to_str(), end_of_text=256))


def train_bpe(files: Iterable[CorpusFile], vocab_size: int, between_files: Callable[[], None]) -> Tokenizer:
    tokenizer = _byte_level(models.BPE())
    words = tokenizer.pre_tokenizer
    short = pre_tokenizers.Split(tokenizers.Regex(f".{{1,{_LONGEST_WORD}}}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, short])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(list(_sample(files, between_files)), trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    end_of_text = tokenizer.token_to_id(END_OF_TEXT)
    return Tokenizer(TokenizerRecord(kind="tokenizers", definition=tokenizer.to_str(), end_of_text=end_of_text))


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sample(files: Iterable[CorpusFile], between_files: Callable[[], None]) -> Iterator[str]:
    """The start of each file. Small files come first, and leave the rest of their share to larger ones."""
    chosen = heapq.nsmallest(_SAMPLE_FILES, files, key=lambda file: file.order_key)
    left = SAMPLE_CHARACTERS
    for done, file in enumerate(sorted(chosen, key=lambda file: file.blob.size)):
        between_files()
        floor = left - left // (len(chosen) - done)
        for item in read_file(file, skip_counter_for(file)):
            if isinstance(item, Conversation):
                item = Passage("\n".join(turn.content for turn in item.turns), ends_document=True)
            if not isinstance(item, Passage) or left <= floor:
                break
            left -= len(item.text)
            yield item.text
