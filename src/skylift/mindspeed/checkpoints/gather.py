"""Gathers full Hugging Face tensors from the shards of a Megatron checkpoint, one at a time and on demand."""

import re
from collections import Counter
from collections.abc import Callable
from math import prod

import torch

from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import rules, variants
from skylift.mindspeed.checkpoints.hf_files import WRONG_CONFIG
from skylift.mindspeed.checkpoints.meta_model import MetaModel
from skylift.mindspeed.checkpoints.pickles import LazyTensor, StateDict
from skylift.mindspeed.checkpoints.rank_files import MegatronCheckpoint, Rank
from skylift.mindspeed.checkpoints.rules import EXPERT, Rule
from skylift.region import Region

_IN_A_LAYER = re.compile(r"(decoder|mtp)\.layers\.(\d+)\.(.*)")


class GatheredTensors:
    def __init__(self, checkpoint: MegatronCheckpoint, meta: MetaModel, get: Callable[[Rank, int], StateDict]) -> None:
        """`get(rank, chunk)` gives that chunk's weights, or tensors that are named and sharded like them."""
        self._checkpoint, self._meta, self._rules = checkpoint, meta, rules.layer_rules(meta)
        # For each full tensor and region of it: the shard that holds the region, and the row at which it starts there.
        self.blocks: dict[str, dict[Region, tuple[LazyTensor, int]]] = {}
        self._seen: set[tuple[Rule, int, int]] = set()  # many ranks hold the same shard
        self.vocab_padding = self.mtp_layers = layers = 0
        for pp, chunk in checkpoint.stages:
            ranks = [rank for rank in checkpoint.ranks if rank.pp == pp]
            if any(len(rank.chunks) != len(checkpoint.ranks[0].chunks) for rank in ranks):
                raise SkyliftError(f"the files in {checkpoint.folder} are of different layouts. Copy them again.")
            # A stage numbers its layers from 0, and MindSpeed's no-op layers leave gaps.
            local = sorted({(x[1], int(x[2])) for x in map(_IN_A_LAYER.match, ranks[0].chunks[chunk]) if x})
            decoder, mtp = ([layer for layer in local if layer[0] == kind] for kind in ("decoder", "mtp"))
            global_index = {layer: layers + n for n, layer in enumerate(decoder)}
            global_index |= {layer: meta.layers + self.mtp_layers + n for n, layer in enumerate(mtp)}
            layers, self.mtp_layers = layers + len(decoder), self.mtp_layers + len(mtp)
            for rank in ranks:
                try:
                    self._add(rank, get(rank, chunk), global_index)
                except SkyliftError as error:
                    raise SkyliftError(f"{rank.file}: {error}") from None
        if layers != meta.layers:
            raise SkyliftError(f"{checkpoint.folder} has {layers} layers, and the config {meta.layers}. {WRONG_CONFIG}")

    def _add(self, rank: Rank, state: StateDict, global_index: dict[tuple[str, int], int]) -> None:
        checkpoint, meta = self._checkpoint, self._meta
        if checkpoint.args.get("moe_tp_extend_ep") is True:  # experts are whole, and TP ranks hold different ones
            etp, ep, ep_rank = 1, checkpoint.ep * checkpoint.tp, rank.ep * checkpoint.tp + rank.tp
        else:
            etp, ep, ep_rank = checkpoint.int_arg("expert_tensor_parallel_size", checkpoint.tp), checkpoint.ep, rank.ep
        ffn = meta.shape("model.layers.0.mlp.experts.0.up_proj.weight")[0] if meta.experts else 0
        state, experts = variants.to_canonical(state, meta.config.hidden_size, ffn // etp), meta.experts // ep
        tensors_per_layer = Counter(name.partition(EXPERT)[0] for name in state if EXPERT in name)
        if wrong := set(tensors_per_layer.values()) - {2 * experts}:
            problem = f"it has {min(wrong) // 2} experts in a layer, and the config makes that {experts}"
            raise SkyliftError(f"{problem}. {WRONG_CONFIG}")
        for name, tensor in state.items():
            rule = rules.OUTSIDE_LAYERS.get(name)
            if (match := _IN_A_LAYER.match(name)) and (match[1], int(match[2])) in global_index:
                rule = self._rules.get(rules.renumbered(match[3], experts * ep_rank) if EXPERT in name else match[3])
                rule = rule and rule.renamed(f"model.layers.{global_index[match[1], int(match[2])]}.")
            if not rule:
                raise SkyliftError(f"{name} has no place in this {meta.config.model_type} model. {WRONG_CONFIG}")
            shards, row = self._shard_count(name, tensor, rule), 0
            if (rule, shards, rank.tp % shards) not in self._seen:
                self._seen.add((rule, shards, rank.tp % shards))
                for source, region in rule.blocks(meta, shards, rank.tp % shards, tensor.shape[0]):
                    self.blocks.setdefault(source, {}).setdefault(region, (tensor, row))
                    row += region.size[0]

    def _shard_count(self, name: str, tensor: LazyTensor, rule: Rule) -> int:
        """Megatron's builds differ in what they leave unsharded, so the shape decides."""
        full, tp = rule.full_shape(self._meta), self._checkpoint.tp
        if rule.padded and tensor.shape[1:] == full[1:] and tensor.shape[0] * tp >= full[0]:
            self.vocab_padding = tensor.shape[0] * tp - full[0]
            return tp
        for shards in (n for n in range(1, tp + 1) if tp % n == 0 and not rule.padded):
            if tuple(size * shards if dim == rule.tp_dim else size for dim, size in enumerate(tensor.shape)) == full:
                return shards
        shapes = f"{list(tensor.shape)} on each of {tp} tensor ranks, and the config makes the whole {list(full)}"
        raise SkyliftError(f"{name} has shape {shapes}. {WRONG_CONFIG}")

    def is_complete(self, name: str) -> bool:
        return name in self.blocks and sum(map(Region.numel, self.blocks[name])) == prod(self._meta.shape(name))

    def dtype(self, name: str) -> torch.dtype:
        return next(iter(self.blocks[name].values()))[0].dtype

    def read(self, name: str) -> torch.Tensor:
        full = torch.empty(self._meta.shape(name), dtype=self.dtype(name))
        previous, values = None, full
        for region, (shard, row) in self.blocks[name].items():
            previous, values = shard, values if shard is previous else shard.read()
            region.put(full, values[row : row + region.size[0]])
        return full
