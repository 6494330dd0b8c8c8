"""Loading a model's tokenizer."""

from pathlib import Path
from typing import Any

import transformers

from skylift.errors import SkyliftError, first_line
from skylift.models import kimi_tokenizer


def load_tokenizer(folder: Path) -> Any:
    advice, pieces = "Copy a model's tokenizer.json and tokenizer_config.json there.", folder / "tokenizer.model"
    only_pieces = pieces.exists() and not (folder / "tokenizer.json").exists()
    # Llama's class in transformers 5 takes any SentencePiece model for BPE, and then gives other ids without a word.
    kind: Any = (
        transformers.PreTrainedTokenizerFast if only_pieces and _is_unigram(pieces) else transformers.AutoTokenizer
    )
    try:
        if kimi_tokenizer.is_in(folder):
            return kimi_tokenizer.load(folder)
        tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        if only_pieces:  # transformers tries tiktoken last, so its error speaks only of that.
            advice = f"If {pieces.name} is a SentencePiece model, it may be damaged: download it again."
        raise SkyliftError(f"the tokenizer in {folder} cannot be loaded: {first_line(error)} {advice}") from None
    # Given no files, transformers builds a tokenizer that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise SkyliftError(f"{folder} has no tokenizer.json. {advice}")
    return tokenizer


def _is_unigram(file: Path) -> bool:
    model = read_pieces(file)
    return bool(model and model.trainer_spec.model_type == model.trainer_spec.UNIGRAM)


def read_pieces(file: Path) -> Any:
    """The SentencePiece model in `file`, or None if it holds none."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(file.read_bytes())
    except DecodeError:  # Llama 3 keeps a tiktoken vocabulary under the usual name.
        return None
    return model if model.pieces else None
