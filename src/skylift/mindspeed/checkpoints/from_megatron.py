"""Writing a Hugging Face folder from a Megatron checkpoint, with one output file in memory at a time."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from skylift.checkpoint import imported
from skylift.checkpoint.imported import MOMENTS, Position
from skylift.console import say
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import description, dialects
from skylift.mindspeed.checkpoints.adam import MASTER, RankAdam
from skylift.mindspeed.checkpoints.gather import Gathered
from skylift.mindspeed.checkpoints.outline import EMBEDDING, HEAD, Outline
from skylift.mindspeed.checkpoints.ranks import Rank, Ranks, State
from skylift.mindspeed.checkpoints.to_megatron import VERSION
from skylift.models.export import save_shards

_PUBLISHED_WITH_COPIES = ("deepseek_v3", "glm4_moe")


class Reader:
    def __init__(self, path: Path, config: str | Path | None, lora: Path | None, told: dict[str, Any]) -> None:
        """Checks all that can be before a byte is written. `told` is how the experts are divided, as in its args."""
        self._ranks = ranks = Ranks(path)
        ranks.complete_args(told)
        self._own: Any = ranks.args.get("skylift") or {}
        if self._own.get("version", VERSION) > VERSION:
            raise SkyliftError(f"{ranks.folder} was written by a later Skylift. Upgrade this one.")
        self._lora = Ranks(lora) if lora else ranks
        self._adapted = any("lora_" in name for rank in self._lora.all for chunk in rank.chunks for name in chunk)
        self._check_lora()
        self.source = description.find(ranks, config)
        self._outline = outline = Outline(self.source)
        description.check(self.source, ranks)
        self._weights = weights = Gathered(ranks, outline, self._merged)
        tied = outline.config.tie_word_embeddings or ranks.args.get("untie_embeddings_and_output_weights") is False
        for name in [*outline.names(weights.mtp_layers), *weights]:
            if not weights.is_whole(name) and not (name == HEAD and tied and HEAD not in weights):
                raise SkyliftError(
                    f"{ranks.folder} lacks {'a part of ' * (name in weights)}{name}. Check that it has the mp_rank_ "
                    "folders of every machine, and that the config is of this model."
                )
        self._tied = HEAD not in weights or (
            outline.config.tie_word_embeddings and torch.equal(weights.read(HEAD), weights.read(EMBEDDING))
        )
        self._names = [name for name in weights if not (name == HEAD and self._tied)]
        samples = 0 if self._adapted else ranks.number("consumed_train_samples")
        self.position = Position(ranks.iteration, samples) if samples and ranks.iteration else None

    def files(self) -> list[Path]:
        return sorted(self._ranks.folder.glob("mp_rank_*/*.pt"))

    def _check_lora(self) -> None:
        lora, ranks = self._lora, self._ranks
        places = [[(x.tp, x.pp, x.ep, len(x.chunks)) for x in each.all] for each in (lora, ranks)]
        if lora is not ranks and (not self._adapted or places[0] != places[1]):
            raise SkyliftError(f"--lora {lora.folder} must hold an adapter, in the same layout as {ranks.folder}.")
        if self._adapted and not (lora.number("lora_alpha") and lora.number("lora_r")):
            raise SkyliftError(f"{lora.folder} has an adapter, but no lora_alpha and lora_r to scale it by.")

    def _merged(self, rank: Rank, chunk: int) -> State:
        if not self._adapted:
            return rank.chunks[chunk]
        state = rank.chunks[chunk] | self._lora.all[self._ranks.all.index(rank)].chunks[chunk]
        return dialects.merged(state, self._lora.number("lora_alpha"), self._lora.number("lora_r"))

    def write(self, target: Path, resumable: bool) -> None:
        """If `resumable`, also what a run needs to go on, as a model folder within."""
        weights, config = self._weights, self._outline.config
        changes: dict[str, Any] = {"dtype": str(weights.dtype(EMBEDDING)).removeprefix("torch.")}
        if self._tied != config.tie_word_embeddings:
            changes["tie_word_embeddings"] = self._tied
        if weights.mtp_layers:
            changes["num_nextn_predict_layers"] = weights.mtp_layers
        elif getattr(config, "num_nextn_predict_layers", 0) and not self._own:
            changes["num_nextn_predict_layers"] = 0
            say("The checkpoint has no layers for multi-token prediction, so the config now names none.")
        if weights.padding:
            say(f"Not converted: the {weights.padding:,} rows with which Megatron pads the vocabulary.")
        if self._adapted:
            say("The adapter is merged. Its step count, data position and optimizer do not come along.")
        description.copy(self.source, target, **changes)
        self._save(target, weights)
        if resumable and self.position:
            description.copy(self.source, target / imported.FOLDER, **changes)
            self._save_training(target, target / imported.FOLDER, self.position)

    def _save(self, target: Path, values: Gathered) -> None:
        """The weights, with those that `values` has taken from there."""
        copies = self._outline.copies(self._weights.mtp_layers)
        usual = copies if self._outline.config.model_type in _PUBLISHED_WITH_COPIES else ()
        origins = {name: name for name in self._names}
        origins |= {name: copies.get(name, HEAD) for name in self._own.get("copies", usual)}
        origins = {name: EMBEDDING if x == HEAD and self._tied else x for name, x in origins.items()}
        save_shards(
            target, ((name, (values if values.is_whole(x) else self._weights).read(x)) for name, x in origins.items())
        )

    def _save_training(self, model: Path, target: Path, position: Position) -> None:
        slots, steps, no_packing_reason = self._adam()
        if slots and any(slots[MASTER].is_whole(x) and self._weights.dtype(x) != torch.float32 for x in self._names):
            self._save(target, slots[MASTER])
        else:
            for file in model.glob("model*.safetensors*"):
                _link(file, target / file.name)
        for slot in MOMENTS if slots else ():
            (target / slot).mkdir()
            shutil.copyfile(target / "config.json", target / slot / "config.json")
            save_shards(target / slot, ((name, slots[slot].read(name).float()) for name in self._trained()))
        args = self._ranks.args
        betas = [args.get(f"adam_beta{n}") for n in (1, 2)]
        adam = {"steps": steps, "betas": betas if all(isinstance(x, float) for x in betas) else None}
        imported.describe(target, position, adam if slots else None)
        along = ", and Adam's state" if slots else ""
        say(f"These come along: step {position.step:,}, the count of {position.samples:,} samples taken{along}.")
        if no_packing_reason:
            say(f"Adam's state does not, and starts from zero: {no_packing_reason}.")
        elif args.get("reuse_fp32_param"):
            say("The fp32 master weights do not: --reuse-fp32-param saves them in a form of its own.")
        say("Nor do the order of the samples, the random state, the loss scale and the learning-rate schedule.")

    def _trained(self) -> list[str]:
        return [name for name in self._names if not name.endswith("e_score_correction_bias")]

    def _adam(self) -> tuple[dict[str, Gathered], int, str]:
        """Its slots and its count of steps, or else why they cannot be had."""
        ranks = self._ranks
        if not any(rank.optimizer for rank in ranks.all):
            return {}, 0, "the checkpoint was saved without it"
        try:
            found = {rank.file: RankAdam(rank, not ranks.args.get("reuse_fp32_param")) for rank in ranks.all}
        except (AttributeError, LookupError, TypeError):
            return {}, 0, "it is saved in a form that Skylift does not know"

        def gathered(slot: str) -> Gathered:
            return Gathered(ranks, self._outline, lambda rank, chunk: found[rank.file].state(chunk, slot))

        slots = {slot: gathered(slot) for slot in (MASTER, *MOMENTS)}
        for name in (name for name in self._trained() if not all(slots[slot].is_whole(name) for slot in MOMENTS)):
            return {}, 0, f"that of {name} is missing, or is not laid out as megatron-core's Adam does"
        return slots, max((step for each in found.values() for step in each.steps), default=0) or ranks.iteration, ""


def _link(file: Path, copy: Path) -> None:
    try:
        os.link(file, copy)
    except OSError:  # not every file system has links
        shutil.copyfile(file, copy)
