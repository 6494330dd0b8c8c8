"""Writing a Megatron checkpoint from a Hugging Face folder, with one rank's file in memory at a time."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from skylift.checkpoint.imported import Position
from skylift.console import say, warn
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import description, dialects, folder, rules
from skylift.mindspeed.checkpoints.layout import Layout
from skylift.mindspeed.checkpoints.outline import EMBEDDING, HEAD, Outline
from skylift.mindspeed.checkpoints.rules import EXPERT, FINAL_NORM, OUTER, OUTPUT_LAYER, WORD_EMBEDDINGS, Rule
from skylift.models import load
from skylift.models.source import ModelSource
from skylift.models.weights import StoredWeights
from skylift.region import Region

VERSION = 1
_NOT_MINDSPEED = ("linear_q_proj", "linear_q_down_proj", "linear_kv_down_proj")
_JOINED, _SPLIT = ("linear_q_up_proj", "linear_kv_up_proj"), ("linear_qk_", "linear_kv_nope", "linear_v.")


class Writer:
    def __init__(self, source: ModelSource, stored: StoredWeights, layout: Layout) -> None:
        """Checks all that can be before a byte is written."""
        self._source, self._stored, self._layout = source, stored, layout
        self._outline = outline = Outline(source)
        layout.check(outline)
        load.dequantising(source.config, stored.required())
        names = self._names = set(stored.plain_names())
        has = sum(f"model.layers.{outline.layers + n}.enorm.weight" in names for n in range(outline.layers))
        self._mtp = has if layout.mtp_layers is None else layout.mtp_layers
        if self._mtp > has:
            raise SkyliftError(f"--mtp-layers is {self._mtp}, and {source.folder} has {has}. Lower it.")
        self._tied = source.config.tie_word_embeddings and (HEAD not in names or self._same(HEAD, EMBEDDING))
        for name in (name for name in outline.names(self._mtp) if not (name == HEAD and self._tied)):
            load.check_missing({name} - names, source)
            load.check_shape(name, stored.shape(name), outline.shape(name) or (), source)
        unused = (*_NOT_MINDSPEED, *(_JOINED if layout.mla_mm_split else _SPLIT))
        self._rules = {name: x for name, x in rules.in_a_layer(outline).items() if not any(y in name for y in unused)}
        for name, rule in self._rules.items():
            if not rules.placed(rule, "model.layers.0.").divides(outline, self._ways(name)):
                raise SkyliftError(f"the heads or columns of {rule.sources[-1]} do not divide by --tp. Lower it.")
        self._stages = layout.layers(outline.layers)
        self._copies = self._account(has)

    def _same(self, first: str, second: str) -> bool:
        return torch.equal(self._stored.read(first), self._stored.read(second if second in self._names else EMBEDDING))

    def _account(self, mtp_layers: int) -> list[str]:
        """Say what is left behind, and return the names that only repeat a tensor."""
        outline = self._outline
        copies = outline.copies(self._mtp)
        for name in (name for name in copies if name in self._names and not self._same(name, copies[name])):
            warn(f"{name} does not come along: Megatron uses {copies[name]} in its place, and the two differ.")
        if self._tied:
            copies = copies | {HEAD: EMBEDDING}
        if mtp_layers > self._mtp:
            say(f"Not converted, as --mtp-layers asks: {mtp_layers - self._mtp} of multi-token prediction's layers.")
        known = {name for rule in self._rules.values() for name in rule.sources}
        for name in sorted(self._names - {*copies, *(rule.sources[0] for rule in OUTER.values())}):
            match = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
            beyond = int(match[1]) - outline.layers if match else -1
            if not (self._mtp <= beyond < mtp_layers or name.endswith("inv_freq")) and (
                not match or match[2] not in known or beyond >= mtp_layers
            ):
                raise SkyliftError(f"{self._source.folder} has {name}, for which Megatron's model has no place.")
        return [name for name in copies if name in self._names]

    def _ways(self, name: str) -> int:
        return self._layout.expert_ways if EXPERT in name else self._layout.tp

    def write(self, target: Path, position: Position | None) -> None:
        layout, step = self._layout, position.step if position else 1  # Megatron takes no 0
        counted = hasattr(self._source.config, "num_nextn_predict_layers") and layout.mtp_layers is not None
        description.copy(
            self._source, target / folder.DESCRIPTION, **{"num_nextn_predict_layers": self._mtp} if counted else {}
        )
        args = self._args() | ({"consumed_train_samples": position.samples} if position else {})
        for pp in range(layout.pp):
            for tp, ep in layout.ranks():
                saved: dict[str, Any] = {"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": step}
                for chunk in range(layout.chunks):
                    state = self._state(layout.stage(pp, chunk), tp, ep)
                    key = f"model{chunk}" if layout.chunks > 1 else "model"
                    saved[key] = dialects.spelled(state, layout.grouped_gemm, layout.transformer_engine)
                name = folder.rank_name(tp, pp if layout.pp > 1 else None, ep if layout.ep > 1 else None)
                (home := target / f"iter_{step:07}" / name).mkdir(parents=True)
                with (home / folder.RANK_FILE).open("wb") as file:
                    try:
                        torch.save(saved, file)
                    except RuntimeError as error:  # it hides a full disk behind a complaint about the position
                        raise error.__context__ or error from None
            if layout.pp > 1:
                say(f"Wrote pipeline rank {pp + 1} of {layout.pp}.")
        (target / folder.TRACKER).write_text(str(step))

    def _state(self, stage: int, tp: int, ep: int) -> dict[str, torch.Tensor]:
        last, outline = stage == len(self._stages) - 1, self._outline
        layers = {f"decoder.layers.{number}.": layer for number, layer in self._stages[stage].items()}
        layers |= {f"mtp.layers.{n}.": outline.layers + n for n in range(self._mtp * last)}
        wanted = {WORD_EMBEDDINGS: OUTER[WORD_EMBEDDINGS]} if not stage or (last and self._mtp) else {}
        held = self._layout.experts(outline.experts, tp, ep)
        for prefix, layer in layers.items():
            for name, rule in self._rules.items():
                if name.startswith(EXPERT) and int(name.split(".")[3]) not in held:
                    continue
                if (rule := rules.placed(rule, f"model.layers.{layer}.")).sources[0] in self._names:
                    wanted[prefix + (rules.renumbered(name, -held.start) if EXPERT in name else name)] = rule
        if last:
            wanted[FINAL_NORM] = OUTER[FINAL_NORM]
        if last and (stage or not self._tied):  # a tied head has a copy of its own on another stage
            wanted[OUTPUT_LAYER] = OUTER[WORD_EMBEDDINGS if self._tied else OUTPUT_LAYER]
        return {
            name: self._part(rule, 1 if rule.dim is None else self._ways(name), tp) for name, rule in wanted.items()
        }

    def _part(self, rule: Rule, ways: int, tp: int) -> torch.Tensor:
        rows = -(-rule.whole_shape(self._outline)[0] // (1 if rule.dim else ways))
        blocks, pieces = rule.blocks(self._outline, ways, tp % ways, rows), {}
        for name in {name for name, _ in blocks}:  # each source is read once
            own = [region for source, region in blocks if source == name]
            spans = (tuple(span for region in own for span in region.spans[0]), *own[0].spans[1:])
            values = self._stored.read(name, Region(own[0].shape, spans))
            if f"{name}_scale_inv" in self._stored:
                values = values.to(self._source.config.dtype or torch.bfloat16)
            pieces[name] = iter(values.split([region.size[0] for region in own]))
        part = torch.cat([next(pieces[name]) for name, _ in blocks] or [self._stored[rule.sources[0]][:0]])
        return torch.cat([part, part.new_zeros(rows - len(part), *part.shape[1:])]) if len(part) < rows else part

    def _args(self) -> dict[str, Any]:
        """Those that Megatron compares on loading, and that MindSpeed's converter reads."""
        layout, outline, config = self._layout, self._outline, self._source.config
        slots, even = outline.layers + len(layout.noop_layers), not layout.pp_layers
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
            "mtp_num_layers": self._mtp,
            "moe_grouped_gemm": layout.grouped_gemm,
            "moe_tp_extend_ep": layout.tp_extend_ep,
            "mla_mm_split": layout.mla_mm_split,
            "transformer_impl": "transformer_engine" if layout.transformer_engine else "local",
        }
        if outline.experts:
            same = ("moe_intermediate_size", "first_k_dense_replace", "n_shared_experts")
            args |= {"num_experts": outline.experts, **{name: getattr(config, name, None) for name in same}}
        if outline.latent:
            args |= {name: getattr(config, name) for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
            args |= {"qk_head_dim": config.qk_nope_head_dim, "qk_pos_emb_head_dim": config.qk_rope_head_dim}
        return {name: value for name, value in args.items() if value is not None}
