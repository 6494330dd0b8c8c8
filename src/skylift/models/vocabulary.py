"""An adapter that was trained after `resize_token_embeddings`, and so has another vocabulary size than its model."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from skylift.errors import SkyliftError, first_line
from skylift.models import hf_compat

# The tensors of an embedding or a head that have a row for each token, under the names that the families use.
_TABLE = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|(word_|tok_)?embeddings|lm_head)\.(weight|lora_B\.weight|lora_embedding_A)$"
)


def adapter_shapes(adapter: Path) -> dict[str, list[int]]:
    """Empty for an adapter that is not in safetensors, which is refused once its weights are needed."""
    file = adapter / "adapter_model.safetensors"
    if not file.exists():
        return {}
    try:
        opened = safe_open(file, "pt")
    except SafetensorError as error:
        raise SkyliftError(f"{file} cannot be read ({first_line(error)}). Copy it again.") from None
    return {key: opened.get_slice(key).get_shape() for key in opened.keys()}  # noqa: SIM118


def adapter_size(adapter: Path, options: dict[str, Any], base_size: int) -> int:
    """The vocabulary size that the adapter was trained with. peft does not record it, so the tensors have to tell."""
    sizes = [
        shape[1] if key.endswith("lora_embedding_A") else shape[0]
        for key, shape in adapter_shapes(adapter).items()
        if len(shape) == 2 and _TABLE.search(hf_compat.strip_peft_wrappers(key))
    ]
    tokens = options.get("trainable_token_indices") or []
    tokens = [token for each in tokens.values() for token in each] if isinstance(tokens, dict) else tokens
    return max(sizes) if sizes else max([base_size, *(token + 1 for token in tokens)])


def resized(table: torch.Tensor, size: int) -> torch.Tensor:
    """New rows are the mean of the old ones, which is what transformers draws them around."""
    if size <= len(table):
        return table[:size]
    mean = table.float().mean(dim=0).to(table.dtype)
    return torch.cat([table, mean.expand(size - len(table), *mean.shape)])


@torch.no_grad()
def resize(model: Any, size: int) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    before = len(embedding.weight)
    if head is not None and head.weight is not embedding.weight:  # Or resizing would tie two tensors that differ.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for table in layer.parameters():
            table[before:] = resized(table[:before], size)[before:]
