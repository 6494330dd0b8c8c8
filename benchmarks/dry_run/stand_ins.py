"""The few parts of Skylift that need real numbers or real peers, and what takes their place. All else runs as it is."""

import numpy as np
import tokenizers
import torch
import transformers

from dry_run.fake_gpu import DEVICE
from skylift.distributed import expert_parallel
from skylift.distributed.world import World
from skylift.engine.model_loader import ModelLoader
from skylift.models import load, support
from skylift.models.initial_weights import InitialWeights
from skylift.models.model_with_adapter import ModelWithAdapter
from skylift.models.weights import StoredWeights
from skylift.ops import graphs
from skylift.ops.kernels import Kernel


def save_config(case, folder):
    """A model's folder without its weights."""
    case.config.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(8)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(folder)


def _uninitialised(owner):
    """In place of reading the weights."""
    options, source = owner._options, owner._source
    model = load.build_meta_model(load.model_class(source, options.is_reward), source.config, options.base_dtype)
    for tensor in [*model.parameters(), *model.buffers()]:
        load.materialise(tensor, DEVICE)
    return model


def _balanced_loads(dispatcher, expert_ids):
    """Every expert gets as many tokens. The host still waits for the counts."""
    loads = _real_loads(dispatcher, expert_ids)
    experts = np.arange(loads.shape[-1])
    even = [x.numel() // len(experts) + (experts < x.numel() % len(experts)) for x in expert_ids]
    return np.broadcast_to(even, loads.shape).copy()


def _metrics(world, metrics, device):
    _real_metrics(world, metrics, device)
    return dict.fromkeys(["/grad_norm", *metrics], 1.0)


_real_loads, _real_metrics = expert_parallel.TokenDispatcher.loads, World.all_reduce_metrics


def install():
    Kernel.find_fault = lambda *_: None
    graphs._is_close = lambda *_: True
    ModelLoader._probe_model = lambda _: None
    ModelLoader._probe = lambda *_: support.ModelCapabilities()
    StoredWeights.absent = False
    ModelWithAdapter._load = _uninitialised
    InitialWeights.read = lambda _, name, region: torch.empty((), device=DEVICE).expand(region.size)
    expert_parallel.TokenDispatcher.loads = _balanced_loads
    World.create_host_groups = lambda _: None
    World.all_gather_object = lambda world, value=None: [value] * world.size
    World.all_reduce_metrics = _metrics
    _register_cudnn_shapes()


def _register_cudnn_shapes():
    """torch has no meta kernels for these two. The shapes are those that `torch.nn.attention.varlen` declares."""

    @torch.library.register_fake("aten::_cudnn_attention_forward")
    def forward(query, key, value, bias, cum_seq_q, cum_seq_k, max_q, max_k, *_, **__):
        lse, seed = (
            query.new_empty(query.shape[1], len(query), dtype=torch.float32),
            query.new_empty((), dtype=torch.int64),
        )
        return torch.empty_like(query), lse, None, None, max_q, max_k, seed, seed.clone(), None

    @torch.library.register_fake("aten::_cudnn_attention_backward")
    def backward(grad, query, key, value, *_, **__):
        return tuple(map(torch.empty_like, (query, key, value)))
