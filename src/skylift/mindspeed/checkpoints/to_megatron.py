"""Writes a Megatron checkpoint from a Hugging Face folder, with one rank's file in memory at a time."""

import re
from argparse import Namespace
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from math import lcm
from pathlib import Path
from typing import Any

import torch

from skylift.checkpoint.imported import Position
from skylift.console import say, warn
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import HF_SUBFOLDER, RANK_FILE, TRACKER, VERSION, hf_files, rules, variants
from skylift.mindspeed.checkpoints.meta_model import EMBEDDING, HEAD, MetaModel
from skylift.mindspeed.checkpoints.rules import EXPERT, FINAL_NORM, OUTPUT_LAYER, OUTSIDE_LAYERS, WORD_EMBEDDINGS, Rule
from skylift.models import load
from skylift.models.source import ModelSource
from skylift.models.weights import StoredWeights
from skylift.region import Region

# Latent attention (MLA) has three forms: NVIDIA's, which is only read, and MindSpeed's with and without --mla-mm-split.
_MLA_NVIDIA = ("linear_q_proj", "linear_q_down_proj", "linear_kv_down_proj")
_MLA_FUSED, _MLA_SPLIT = ("linear_q_up_proj", "linear_kv_up_proj"), ("linear_qk_", "linear_kv_nope", "linear_v.")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The layout flags of `skylift convert`."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int | None = None
    pp_layers: tuple[int, ...] = ()
    noop_layers: tuple[int, ...] = ()
    mtp_layers: int | None = None
    dualpipev: bool = False
    grouped_gemm: bool = False
    tp_extend_ep: bool = False
    mla_mm_split: bool = False
    transformer_engine: bool = False

    @property
    def chunks(self) -> int:
        return 2 if self.dualpipev else self.vpp

    def shard_count(self, name: str) -> int:
        return self.tp if EXPERT not in name else 1 if self.tp_extend_ep else self.etp or self.tp

    def ranks(self) -> list[tuple[int, int]]:
        """The TP and EP rank of each file of a stage. The experts have a grid of their own over the same processes."""
        etp = self.etp or self.tp
        return [(rank % self.tp, rank // etp % self.ep) for rank in range(lcm(self.tp, etp * self.ep))]

    def local_experts(self, count: int, tp: int, ep: int) -> range:
        groups, index = (self.ep * self.tp, ep * self.tp + tp) if self.tp_extend_ep else (self.ep, ep)
        return range(count // groups * index, count // groups * (index + 1))

    def stage_layers(self, count: int) -> list[dict[int, int]]:
        """For each pipeline stage, a map from a layer's index there to its index in the model."""
        stages, slots = self.pp * self.chunks, count + len(self.noop_layers)
        bounds = pairwise(accumulate(self.pp_layers or [slots // stages] * stages, initial=0))
        real = [slot for slot in range(slots) if slot not in self.noop_layers]
        return [{slot - start: n for n, slot in enumerate(real) if start <= slot < end} for start, end in bounds]

    def check(self, meta: MetaModel) -> None:
        stages, slots = self.pp * self.chunks, meta.layers + len(self.noop_layers)
        if self.chunks > 1 and self.pp == 1:
            raise SkyliftError("--vpp and --dualpipev need --pp 2 or more.")
        if self.dualpipev and self.vpp > 2:
            raise SkyliftError("--dualpipev has two virtual stages on each rank. Leave out --vpp.")
        if (self.ep > 1 or self.etp or self.grouped_gemm or self.tp_extend_ep) and not meta.experts:
            raise SkyliftError("--ep, --etp, --grouped-gemm and --tp-extend-ep need a model with experts.")
        if meta.experts % (groups := self.ep * self.tp if self.tp_extend_ep else self.ep):
            raise SkyliftError(f"the {meta.experts} experts do not divide over {groups} ranks. Change --ep.")
        if self.tp % (self.etp or 1):
            raise SkyliftError("--etp must divide --tp.")
        if self.tp_extend_ep and self.etp:
            raise SkyliftError("--tp-extend-ep leaves experts whole. Leave out --etp.")
        if self.mla_mm_split and not (meta.has_mla and meta.config.q_lora_rank):
            raise SkyliftError("--mla-mm-split needs a model with latent attention and a q_lora_rank.")
        if len(set(self.noop_layers) & set(range(slots))) < len(self.noop_layers):
            raise SkyliftError(f"--noop-layers must be different numbers below {slots}.")
        if self.pp_layers and (len(self.pp_layers), sum(self.pp_layers)) != (stages, slots):
            raise SkyliftError(f"--pp-layers needs {stages} numbers, one for each stage, that add up to {slots}.")
        if not self.pp_layers and slots % stages:
            raise SkyliftError(f"{slots} layers do not divide over {stages} stages. Give --pp-layers or --noop-layers.")


class Writer:
    def __init__(self, source: ModelSource, stored: StoredWeights, layout: Layout) -> None:
        """Checks all it can before anything is written."""
        self._source, self._stored, self._layout = source, stored, layout
        self._meta = meta = MetaModel(source)
        layout.check(meta)
        load.dequantisation_options(source, stored.required())
        names = self._names = set(stored.plain_names())
        stored_mtp = sum(f"model.layers.{meta.layers + n}.enorm.weight" in names for n in range(meta.layers))
        self._mtp_layers = stored_mtp if layout.mtp_layers is None else layout.mtp_layers
        if self._mtp_layers > stored_mtp:
            raise SkyliftError(f"--mtp-layers is {self._mtp_layers}, and {source.folder} has {stored_mtp}. Lower it.")
        self._tied = source.config.tie_word_embeddings and (HEAD not in names or self._equal(HEAD, EMBEDDING))
        for name in (name for name in meta.required_names(self._mtp_layers) if not (name == HEAD and self._tied)):
            load.check_missing({name} - names, source)
            load.check_shape(name, stored.shape(name), meta.shape(name), source)
        unused = (*_MLA_NVIDIA, *(_MLA_FUSED if layout.mla_mm_split else _MLA_SPLIT))
        self._rules = {name: x for name, x in rules.layer_rules(meta).items() if not any(y in name for y in unused)}
        for name, rule in self._rules.items():
            if not rule.renamed("model.layers.0.").divides(meta, layout.shard_count(name)):
                raise SkyliftError(f"the heads or columns of {rule.sources[-1]} do not divide by --tp. Lower it.")
        self._stages = layout.stage_layers(meta.layers)
        copies = meta.mtp_copies(self._mtp_layers) | ({HEAD: EMBEDDING} if self._tied else {})
        self._copies = [name for name in copies if name in names]  # recorded, so that a round trip restores them
        for name in self._copies:
            if name != HEAD and not self._equal(name, copies[name]):
                warn(f"{name} does not come along: Megatron uses {copies[name]} in its place, and the two differ.")
        self._check_nothing_is_dropped(stored_mtp)

    def _equal(self, first: str, second: str) -> bool:
        return torch.equal(self._stored.read(first), self._stored.read(second if second in self._names else EMBEDDING))

    def _check_nothing_is_dropped(self, stored_mtp: int) -> None:
        if dropped := stored_mtp - self._mtp_layers:
            say(f"Not converted, as --mtp-layers asks: {dropped} of multi-token prediction's layers.")
        known = {name for rule in self._rules.values() for name in rule.sources}
        for name in sorted(self._names - {*self._copies, *(rule.sources[0] for rule in OUTSIDE_LAYERS.values())}):
            match = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
            in_a_layer = match and int(match[1]) < self._meta.layers + stored_mtp
            accounted_for = match and (match[2] in known or int(match[1]) >= self._meta.layers + self._mtp_layers)
            if not ((in_a_layer and accounted_for) or name.endswith("inv_freq")):
                raise SkyliftError(f"{self._source.folder} has {name}, for which Megatron's model has no place.")

    def write(self, target: Path, position: Position | None) -> None:
        layout, step = self._layout, position.step if position else 1  # Megatron does not load a step of 0
        sets_mtp = hasattr(self._source.config, "num_nextn_predict_layers") and layout.mtp_layers is not None
        changes = {"num_nextn_predict_layers": self._mtp_layers} if sets_mtp else {}
        hf_files.copy(self._source, target / HF_SUBFOLDER, changes)
        args = self._args() | ({"consumed_train_samples": position.samples} if position else {})
        for pp in range(layout.pp):
            for tp, ep in layout.ranks():
                saved: dict[str, Any] = {"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": step}
                for chunk in range(layout.chunks):
                    stage = chunk * layout.pp + (layout.pp - 1 - pp if layout.dualpipev and chunk else pp)
                    state, key = self._state_dict(stage, tp, ep), f"model{chunk}" if layout.chunks > 1 else "model"
                    saved[key] = variants.from_canonical(state, layout.grouped_gemm, layout.transformer_engine)
                axes = "".join(f"_{rank:03}" for rank, size in ((pp, layout.pp), (ep, layout.ep)) if size > 1)
                (folder := target / f"iter_{step:07}" / f"mp_rank_{tp:02}{axes}").mkdir(parents=True)
                with (folder / RANK_FILE).open("wb") as file:
                    try:
                        torch.save(saved, file)
                    except RuntimeError as error:  # it hides a full disk behind a complaint about the position
                        raise error.__context__ or error from None
            if layout.pp > 1:
                say(f"Wrote pipeline rank {pp + 1} of {layout.pp}.")
        (target / TRACKER).write_text(str(step))

    def _state_dict(self, stage: int, tp: int, ep: int) -> dict[str, torch.Tensor]:
        is_last = stage == len(self._stages) - 1
        mtp_layers = self._mtp_layers if is_last else 0
        layers = {f"decoder.layers.{local}.": layer for local, layer in self._stages[stage].items()}
        layers |= {f"mtp.layers.{n}.": self._meta.layers + n for n in range(mtp_layers)}
        wanted = {WORD_EMBEDDINGS: OUTSIDE_LAYERS[WORD_EMBEDDINGS]} if stage == 0 or mtp_layers else {}
        experts = self._layout.local_experts(self._meta.experts, tp, ep)
        for (prefix, layer), (name, rule) in product(layers.items(), self._rules.items()):
            if name.startswith(EXPERT) and int(name.split(".")[3]) not in experts:
                continue
            if (rule := rule.renamed(f"model.layers.{layer}.")).sources[0] in self._names:
                wanted[prefix + (rules.renumbered(name, -experts.start) if EXPERT in name else name)] = rule
        if is_last:
            wanted[FINAL_NORM] = OUTSIDE_LAYERS[FINAL_NORM]
        if is_last and (stage or not self._tied):  # a tied head is a copy of the embedding if it is on another stage
            wanted[OUTPUT_LAYER] = OUTSIDE_LAYERS[WORD_EMBEDDINGS if self._tied else OUTPUT_LAYER]
        return {name: self._shard(name, rule, tp) for name, rule in wanted.items()}

    def _shard(self, name: str, rule: Rule, tp: int) -> torch.Tensor:
        shards = 1 if rule.tp_dim is None else self._layout.shard_count(name)
        rows = -(-rule.full_shape(self._meta)[0] // (shards if rule.tp_dim == 0 else 1))
        blocks, pieces = rule.blocks(self._meta, shards, tp % shards, rows), {}
        for source in {source for source, _ in blocks}:  # read all the blocks of one source at once
            regions = [region for each, region in blocks if each == source]
            spans = (tuple(span for region in regions for span in region.spans[0]), *regions[0].spans[1:])
            values = self._stored.read(source, Region(regions[0].shape, spans))
            if f"{source}_scale_inv" in self._stored:  # an fp8 weight, which `read` has dequantised
                values = values.to(self._source.config.dtype or torch.bfloat16)
            pieces[source] = iter(values.split([region.size[0] for region in regions]))
        shard = torch.cat([next(pieces[source]) for source, _ in blocks] or [self._stored[rule.sources[0]][:0]])
        return torch.cat([shard, shard.new_zeros(rows - len(shard), *shard.shape[1:])]) if len(shard) < rows else shard

    def _args(self) -> dict[str, Any]:
        """The args that Megatron compares on loading, and that MindSpeed's converter reads."""
        layout, meta, config = self._layout, self._meta, self._source.config
        slots, even = meta.layers + len(layout.noop_layers), not layout.pp_layers
        args = {
            "skylift": {"version": VERSION, "copies": self._copies},
            "num_layers": slots,
            "hidden_size": config.hidden_size,
            "ffn_hidden_size": config.intermediate_size,
            "intermediate_size": config.intermediate_size,
            "num_attention_heads": config.num_attention_heads,
            "group_query_attention": config.num_key_value_heads != config.num_attention_heads,
            "num_query_groups": config.num_key_value_heads,
            "num_key_value_heads": config.num_key_value_heads,
            "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            "max_position_embeddings": config.max_position_embeddings,
            "add_position_embedding": True,
            "position_embedding_type": "rope",
            "rotary_base": config.rope_parameters["rope_theta"],
            "norm_epsilon": config.rms_norm_eps,
            "vocab_size": config.vocab_size,
            "padded_vocab_size": -(-config.vocab_size // layout.tp) * layout.tp,
            "untie_embeddings_and_output_weights": not self._tied,
            "tensor_model_parallel_size": layout.tp,
            "pipeline_model_parallel_size": layout.pp,
            "expert_model_parallel_size": layout.ep,
            "expert_tensor_parallel_size": layout.etp or layout.tp,
            "num_layers_per_virtual_pipeline_stage": slots // len(self._stages) if layout.chunks > 1 and even else None,
            "num_layer_list": ",".join(map(str, layout.pp_layers)) or None,
            "noop_layers": ",".join(map(str, layout.noop_layers)) or None,
            "schedules_method": "dualpipev" if layout.dualpipev else None,
            "mtp_num_layers": self._mtp_layers,
            "moe_grouped_gemm": layout.grouped_gemm,
            "moe_tp_extend_ep": layout.tp_extend_ep,
            "mla_mm_split": layout.mla_mm_split,
            "transformer_impl": "transformer_engine" if layout.transformer_engine else "local",
        }
        if meta.experts:
            same_names = ("moe_intermediate_size", "first_k_dense_replace", "n_shared_experts")
            args |= {"num_experts": meta.experts, **{name: getattr(config, name, None) for name in same_names}}
        if meta.has_mla:
            args |= {name: getattr(config, name) for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
            args |= {"qk_head_dim": config.qk_nope_head_dim, "qk_pos_emb_head_dim": config.qk_rope_head_dim}
        return {name: value for name, value in args.items() if value is not None}
