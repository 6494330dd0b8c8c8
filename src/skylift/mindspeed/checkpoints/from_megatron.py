"""Writes a Hugging Face folder from a Megatron checkpoint, with one output file in memory at a time."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from skylift.checkpoint import imported
from skylift.checkpoint.imported import MOMENTS, Position
from skylift.console import say
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import VERSION, hf_files, variants
from skylift.mindspeed.checkpoints.adam import MASTER, RankAdamState
from skylift.mindspeed.checkpoints.gather import GatheredTensors
from skylift.mindspeed.checkpoints.meta_model import EMBEDDING, HEAD, MetaModel
from skylift.mindspeed.checkpoints.pickles import StateDict
from skylift.mindspeed.checkpoints.rank_files import MegatronCheckpoint, Rank
from skylift.models.export import save_shards

_PUBLISHED_WITH_MTP_COPIES = ("deepseek_v3", "glm4_moe")


class Reader:
    def __init__(self, path: Path, config: str | Path | None, lora: Path | None, expert_args: dict[str, Any]) -> None:
        """Checks all it can before anything is written. `expert_args` are for a checkpoint that has no args."""
        self.checkpoint = checkpoint = MegatronCheckpoint(path)
        checkpoint.complete_args(expert_args)
        self._skylift_args: Any = checkpoint.args.get("skylift") or {}
        if self._skylift_args.get("version", VERSION) > VERSION:
            raise SkyliftError(f"{checkpoint.folder} was written by a later Skylift. Upgrade this one.")
        self._adapter = _find_adapter(checkpoint, lora)
        self.source = hf_files.find(checkpoint, config)
        self._meta = meta = MetaModel(self.source)
        hf_files.check(self.source, checkpoint)
        self._weights = weights = GatheredTensors(checkpoint, meta, self._merged_weights)
        config_ties, has_head = meta.config.tie_word_embeddings, HEAD in weights.blocks
        may_lack_head = config_ties or checkpoint.args.get("untie_embeddings_and_output_weights") is False
        for name in [*meta.required_names(weights.mtp_layers), *weights.blocks]:
            if not weights.is_complete(name) and not (name == HEAD and may_lack_head and not has_head):
                fix = "Check that it has the mp_rank_ folders of every machine, and that the config is of this model."
                raise SkyliftError(f"{checkpoint.folder} lacks {'a part of ' * (name in weights.blocks)}{name}. {fix}")
        self._tied = not has_head or (config_ties and torch.equal(weights.read(HEAD), weights.read(EMBEDDING)))
        self._names = [name for name in weights.blocks if not (name == HEAD and self._tied)]
        self._trained_names = [name for name in self._names if not name.endswith("e_score_correction_bias")]
        samples = 0 if self._adapter else checkpoint.int_arg("consumed_train_samples")
        self.position = Position(checkpoint.iteration, samples) if samples and checkpoint.iteration else None

    def _merged_weights(self, rank: Rank, chunk: int) -> StateDict:
        if not (adapter := self._adapter):
            return rank.chunks[chunk]
        state = rank.chunks[chunk] | adapter.ranks[self.checkpoint.ranks.index(rank)].chunks[chunk]
        return variants.merge_lora(state, adapter.int_arg("lora_alpha"), adapter.int_arg("lora_r"))

    def write(self, target: Path, resumable: bool) -> None:
        """If `resumable`, also write what a run needs to go on, as a second model folder inside `target`."""
        weights, config = self._weights, self._meta.config
        changes: dict[str, Any] = {"dtype": str(weights.dtype(EMBEDDING)).removeprefix("torch.")}
        if self._tied != config.tie_word_embeddings:
            changes["tie_word_embeddings"] = self._tied
        if weights.mtp_layers:
            changes["num_nextn_predict_layers"] = weights.mtp_layers
        elif getattr(config, "num_nextn_predict_layers", 0) and not self._skylift_args:
            changes["num_nextn_predict_layers"] = 0
            say("The checkpoint has no layers for multi-token prediction, so the config now names none.")
        if weights.vocab_padding:
            say(f"Not converted: the {weights.vocab_padding:,} rows with which Megatron pads the vocabulary.")
        if self._adapter:
            say("The adapter is merged. Its step count, data position and optimizer do not come along.")
        hf_files.copy(self.source, target, changes)
        self._save_weights(target, weights)
        if resumable and self.position:
            hf_files.copy(self.source, target / imported.FOLDER, changes)
            self._save_training_state(target, target / imported.FOLDER, self.position)

    def _save_weights(self, target: Path, preferred: GatheredTensors) -> None:
        """Each weight is taken from `preferred` if that has it, and otherwise from the model."""
        copies = self._meta.mtp_copies(self._weights.mtp_layers)
        published = copies if self._meta.config.model_type in _PUBLISHED_WITH_MTP_COPIES else ()
        originals = {name: name for name in self._names}
        originals |= {name: copies.get(name, HEAD) for name in self._skylift_args.get("copies", published)}

        def read(name: str) -> torch.Tensor:
            name = EMBEDDING if name == HEAD and self._tied else name
            return (preferred if preferred.is_complete(name) else self._weights).read(name)

        save_shards(target, ((name, read(original)) for name, original in originals.items()))

    def _save_training_state(self, model: Path, target: Path, position: Position) -> None:
        slots, steps, problem = self._gather_adam()
        if slots and any(slots[MASTER].is_complete(x) and self._weights.dtype(x) != torch.float32 for x in self._names):
            self._save_weights(target, slots[MASTER])
        else:
            for file in model.glob("model*.safetensors*"):
                try:
                    os.link(file, target / file.name)
                except OSError:  # not every file system has hard links
                    shutil.copyfile(file, target / file.name)
        for slot in MOMENTS if slots else ():
            (target / slot).mkdir()
            shutil.copyfile(target / "config.json", target / slot / "config.json")
            save_shards(target / slot, ((name, slots[slot].read(name).float()) for name in self._trained_names))
        betas = [self.checkpoint.args.get(name) for name in ("adam_beta1", "adam_beta2")]
        adam = {"steps": steps, "betas": betas if all(isinstance(x, float) for x in betas) else None}
        imported.describe(target, position, adam if slots else None)
        also = ", and Adam's state" if slots else ""
        say(f"These come along: step {position.step:,}, the count of {position.samples:,} samples taken{also}.")
        if problem:
            say(f"Adam's state does not, and starts from zero: {problem}.")
        elif self.checkpoint.args.get("reuse_fp32_param"):
            say("The fp32 master weights do not: --reuse-fp32-param saves them in a form of its own.")
        say("Nor do the order of the samples, the random state, the loss scale and the learning-rate schedule.")

    def _gather_adam(self) -> tuple[dict[str, GatheredTensors], int, str]:
        """The master weights and moments, Adam's step count, and the reason if they cannot be had."""
        checkpoint, has_masters = self.checkpoint, not self.checkpoint.args.get("reuse_fp32_param")
        if not any(rank.optimizer for rank in checkpoint.ranks):
            return {}, 0, "the checkpoint was saved without it"
        try:
            states = {rank.file: RankAdamState(rank, has_masters) for rank in checkpoint.ranks}
        except (AttributeError, LookupError, TypeError):
            return {}, 0, "it is saved in a form that Skylift does not know"

        def gather(slot: str) -> GatheredTensors:
            return GatheredTensors(checkpoint, self._meta, lambda rank, chunk: states[rank.file].state(chunk, slot))

        slots = {slot: gather(slot) for slot in (MASTER, *MOMENTS)}
        if missing := [name for name in self._trained_names if not all(slots[x].is_complete(name) for x in MOMENTS)]:
            return {}, 0, f"that of {missing[0]} is missing, or is not laid out as megatron-core's Adam does"
        return slots, max(state.step for state in states.values()) or checkpoint.iteration, ""


def _find_adapter(base: MegatronCheckpoint, lora: Path | None) -> MegatronCheckpoint | None:
    """The checkpoint that holds a LoRA adapter, which may be `base` itself."""
    adapter = MegatronCheckpoint(lora) if lora else base
    has_lora = adapter.has_tensor("lora_")
    layouts = [[(rank.tp, rank.pp, rank.ep, len(rank.chunks)) for rank in each.ranks] for each in (adapter, base)]
    if lora and (not has_lora or layouts[0] != layouts[1]):
        raise SkyliftError(f"--lora {adapter.folder} must hold an adapter, in the same layout as {base.folder}.")
    if has_lora and not (adapter.int_arg("lora_alpha") and adapter.int_arg("lora_r")):
        raise SkyliftError(f"{adapter.folder} has an adapter, but no lora_alpha and lora_r to scale it by.")
    return adapter if has_lora else None
