"""A SentencePiece model as a `tokenizer.json`. transformers' own conversion assumes Llama's settings."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

from ...core.errors import BadInputError, missing_extra

_SPACE = "▁"


def sentencepiece_as_json(model: bytes) -> str:
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    except ImportError:
        raise missing_extra("sentencepiece", "Exporting a SentencePiece tokenizer") from None
    proto = ModelProto.FromString(model)
    tokenizer = Tokenizer(_model(proto))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    spelling = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", left=proto.normalizer_spec.add_dummy_prefix)])
    tokenizer.add_special_tokens([it.piece for it in proto.pieces if it.type in (it.CONTROL, it.UNKNOWN)])
    tokenizer.add_tokens([AddedToken(it.piece, normalized=False) for it in proto.pieces if it.type == it.USER_DEFINED])
    return str(tokenizer.to_str())


def _model(proto: Any) -> Any:
    spec = proto.trainer_spec
    if spec.model_type not in (spec.UNIGRAM, spec.BPE) or spec.treat_whitespace_as_suffix:
        raise BadInputError(
            "This kind of SentencePiece model has no equivalent in transformers.", "Write it as it is with --raw."
        )
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram([(it.piece, it.score) for it in proto.pieces], spec.unk_id, spec.byte_fallback)
    ids = {it.piece: token for token, it in enumerate(proto.pieces)}
    # SentencePiece joins the pair that makes the piece with the best score, wherever that piece is cut.
    merges = [
        (it.piece[:cut], it.piece[cut:])
        for it in sorted(proto.pieces, key=lambda it: -it.score)
        for cut in range(1, len(it.piece))
        if it.type == it.NORMAL and it.piece[:cut] in ids and it.piece[cut:] in ids
    ]
    unknown = proto.pieces[spec.unk_id].piece
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback)


def _normalizer(spec: Any) -> Any:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
