"""Exporting a plain Hugging Face folder, with every tensor of the source checkpoint under its original name."""

import copy
import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from skylift.errors import SkyliftError
from skylift.models import export_config, export_tokenizer, hf_compat, model_card
from skylift.models.export_tokenizer import edit_json
from skylift.models.source import OVERRIDES_FILE, OVERRIDES_VERSION, ModelSource, read_json
from skylift.models.weights import StoredWeights

SHARD_BYTES = 5 * 10**9
_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight$")
Tensors = Iterable[tuple[str, torch.Tensor]]
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEGAL = re.compile(r"(?i)(licen[cs]e|notice|use_policy)([-_][-\w]*)?(\.(md|txt))?")
# What an export has in a new form.
_REWRITTEN = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|(adapter_)?config\.json"
)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a full disk into a message. safetensors and tokenizers report it with errors of their own, as text."""
    try:
        yield
    except Exception as error:
        quoted = re.search(r"\(os error (\d+)\)", str(error))
        if (number := int(quoted[1]) if quoted else getattr(error, "errno", None)) not in _NO_ROOM:
            raise
        raise SkyliftError(
            f"the model cannot be written in {folder.parent}: {os.strerror(number)}. "
            "Make room there, then run the same command again."
        ) from None


def save_companions(folder: Path, source: ModelSource, stop_ids: list[int] | None) -> None:
    """The source's tokenizer, processor and licence. With `stop_ids`, also a generation config that stops at them."""
    export_tokenizer.save(folder, source)
    for file in source.processor_folder.glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)
        template = {"chat_template": source.tokenizer.chat_template} if "chat_template" in read_json(file) else {}
        edit_json(folder / file.name, template, remove=["auto_map"])
    for file in (file for file in _source_files(source) if _LEGAL.fullmatch(file.name)):
        shutil.copyfile(file, folder / file.name)
    if stop_ids is not None:
        _save_generation_config(folder / "generation_config.json", source, stop_ids)


def _source_files(source: ModelSource) -> list[Path]:
    folders = filter(None, (source.folder, source.adapter))
    return [file for home in folders for file in sorted(home.glob("[!.]*")) if file.is_file()]


def _save_generation_config(file: Path, source: ModelSource, stop_ids: list[int]) -> None:
    if published := [x for x in _source_files(source) if x.name == file.name]:
        shutil.copyfile(published[-1], file)  # An adapter's own comes before its model's.
    else:
        hf_compat.mark_customised(generation := source.generation_config())
        generation.to_json_file(file)
    own = read_json(file).get("eos_token_id")
    own = [] if own is None else [own] if isinstance(own, int) else own
    if (stops := list(dict.fromkeys([*own, *source.stop_ids(), *stop_ids]))) != own:
        edit_json(file, {"eos_token_id": stops[0] if len(stops) == 1 else stops}, [hf_compat.FROM_MODEL_CONFIG])


def name_left_out(folder: Path, source: ModelSource) -> None:
    """Any other file of the source may be code, or describe its old weights, or be the user's own."""
    known = {"generation_config.json", OVERRIDES_FILE, *(x.name for x in folder.iterdir())}
    files = [x for x in _source_files(source) if not (_REWRITTEN.fullmatch(x.name) or model_card.is_ours(x))]
    names = sorted({x.name for x in files} - known)
    if names and not source.in_memory:
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        source.say_once(f"The export leaves out these files of its source: {listed}. Copy any that still apply.")


def save_adapter(
    folder: Path,
    peft_model: Any,
    source: ModelSource,
    trained: dict[str, torch.Tensor],
    frozen: dict[str, torch.Tensor],
) -> None:
    """`frozen` is what the source's adapter stores and training left alone. `trained` has a tied weight only once."""
    model, file = peft_model.get_base_model(), folder / "adapter_model.safetensors"
    values = {model.get_parameter(name): tensor for name, tensor in trained.items()}
    trained = {name: values[x] for name, x in model.named_parameters(remove_duplicate=False) if x in values}
    state = peft_model.state_dict() | {hf_compat.PEFT_PREFIX + name: x for name, x in (frozen | trained).items()}
    peft_model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    # Tensors of the base model, which peft would save only in part, and from weights that may have been rounded.
    if base := {name: x for name, x in frozen.items() if ".default" not in name}:
        tensors = load_file(file) | {hf_compat.PEFT_PREFIX + name: x.clone() for name, x in base.items()}
        save_file(tensors, folder / "adapter.part", metadata={"format": "pt"})
        (folder / "adapter.part").replace(file)
    shutil.copymode(folder / "adapter_config.json", file)
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
    if source.overrides:
        record = {"version": OVERRIDES_VERSION, "model_config": source.overrides}
        (folder / OVERRIDES_FILE).write_text(json.dumps(record, indent=2))


def save_config(
    folder: Path, model: Any, source: ModelSource, dtype: torch.dtype, is_reward: bool, scheme: Any
) -> None:
    config = copy.deepcopy(source.config)
    for part in (config, config.get_text_config()):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
        vars(part).pop("auto_map", None)  # It points to the source's remote code, which was not used.
        if not is_reward and hasattr(part, "tie_word_embeddings"):
            part.tie_word_embeddings = part.tie_word_embeddings and _head_is_tied(model)
    if is_reward or type(model.config) is type(config):  # Otherwise the model is the text part of a larger one.
        config.architectures = [type(model).__name__]
    if scheme:
        config.quantization_config = scheme
    export_config.save(folder, source, config)


def _head_is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is None or head.weight is model.get_input_embeddings().weight


def export_dtypes(model: Any, stored: StoredWeights, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The dtype of each tensor to export. A tied copy is left out unless the source checkpoint has it too."""
    state = model.state_dict(keep_vars=True)
    tied = hf_compat.tied_weights(model)
    return {
        name: dtype if tensor.is_floating_point() and not hf_compat.stays_fp32(model, name) else tensor.dtype
        for name, tensor in state.items()
        if not (name in tied and tensor is state.get(tied[name]) and name not in stored)
    }


def disk_tensors(
    model: Any, tensors: Tensors, source: ModelSource, stored: StoredWeights, dtype: Any, to_pack: list[str], pack: Any
) -> Tensors:
    """Yield every tensor of the export under its checkpoint name, holding one layer of `tensors` at a time.

    Each weight in `to_pack` is quantised: it is replaced by the tensors that `pack(name, tensor)` yields.
    """
    state, prefix = model.state_dict(), f"{model.base_model_prefix}."
    written = set()
    # A conversion may join several tensors of one layer, never of two.
    for _, layer in groupby(tensors, lambda pair: re.sub(r"(?<=\.\d)(\d*)\..*", r"\1", pair[0])):
        layer_tensors = dict(layer)
        packing = {id(tensor): True for name, tensor in layer_tensors.items() if name in to_pack}
        for name, tensor in hf_compat.revert_weight_conversion(model, layer_tensors).items():
            # Some checkpoints (GPT-2) have no prefix. With a new head on top, the names must be the standard ones.
            if not stored.has(name) and stored.has(name.removeprefix(prefix)) and _head_adds_nothing(model, state):
                name = name.removeprefix(prefix)
            written.add(name)
            # When it loads the export, transformers expects separately stored experts to be quantised too.
            quantised = packing.pop(id(tensor), False) or _EXPERT.search(name)
            yield from pack(name, tensor) if pack and quantised else [(name, tensor)]
        if packing:
            raise SkyliftError("--quant.export cannot be used: this family stores its linear layers in another form.")
    if "score.weight" not in state:
        yield from _unused(source, stored, written, prefix, dtype)


def _head_adds_nothing(model: Any, state: dict[str, torch.Tensor]) -> bool:
    return "score.weight" not in state and _head_is_tied(model)


def _unused(source: ModelSource, stored: StoredWeights, written: set[str], prefix: str, dtype: torch.dtype) -> Tensors:
    """Copy the source's tensors that were never loaded, such as multi-token-prediction layers or a vision tower."""
    new_depth = any(re.search("n_layer|num_.*layers", name) for name in source.overrides)
    for name in stored.plain_names():
        if name in written or prefix + name in written or not stored.has(name):
            continue
        if new_depth and re.match(r"((model|transformer|backbone|language_model)\.)*(layers|h)\.\d+\.", name):
            continue
        is_quantised = f"{name}_scale_inv" in stored or name in stored.integers
        yield name, stored.read(name).to(dtype) if is_quantised else stored[name]


def save_shards(folder: Path, tensors: Tensors, share: int | None = None, stem: str = "model") -> None:
    """Write safetensors files of 1 to 5 GB, holding one in memory at a time. `share` is one rank's bytes of weights."""
    limit = min(SHARD_BYTES, max(share or SHARD_BYTES, SHARD_BYTES // 5))
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    total = pending_bytes = 0

    def flush() -> None:
        with writing(folder):
            save_file(pending, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / f"{len(shards)}.part")  # safetensors sets mode 600.
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > limit:
            flush()
            pending_bytes = 0
        pending[name] = tensor.clone(memory_format=torch.contiguous_format)  # safetensors refuses shared memory.
        total, pending_bytes = total + tensor.nbytes, pending_bytes + tensor.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"{stem}-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
