"""Real megatron-core jobs on four CPU ranks. Each builds its model, loads a checkpoint, runs or trains, and saves.

Run as a script, since megatron-core keeps its process groups in globals and has to be told that the CPU is its GPU.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def take_the_cpu_for_a_gpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda self, *_, **__: self
    tensor, zeros = torch.tensor, torch.zeros
    torch.tensor = lambda *args, device=None, **options: tensor(*args, **options)
    torch.zeros = lambda *args, device=None, **options: zeros(*args, **options)
    kind = torch.Tensor.type
    torch.Tensor.type = lambda x, *args: kind(x, *args) if args else kind(x).replace("torch.", "torch.cuda.")


take_the_cpu_for_a_gpu()

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

# Without Transformer Engine, two of its modules fail to notice.
moe_utils.te_general_gemm, multi_latent_attention.HAVE_TE = None, False


class Attention(torch.nn.Module):
    """For latent attention, which megatron-core runs only on Transformer Engine's kernel. It has no weights."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, *inputs, **_):
        heads_first = (x.permute(1, 2, 0, 3) for x in inputs[:3])
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=self.scale)
        return mixed.permute(2, 0, 1, 3).flatten(2)


def build(hf, sizes, dtype):
    latent, experts = (
        "kv_lora_rank" in hf,
        hf.get("num_experts") or hf.get("num_local_experts") or hf.get("n_routed_experts"),
    )
    fields = {
        "num_layers": hf["num_hidden_layers"],
        "hidden_size": hf["hidden_size"],
        "ffn_hidden_size": hf["intermediate_size"],
        "num_attention_heads": hf["num_attention_heads"],
        "num_query_groups": hf["num_key_value_heads"],
        "kv_channels": 8,
        "layernorm_epsilon": hf["rms_norm_eps"],
        "add_qkv_bias": hf["model_type"] == "qwen2" or hf.get("attention_bias", False),
        "qk_layernorm": latent or hf["model_type"].startswith("qwen3") or hf.get("use_qk_norm", False),
        "rotary_interleaved": hf["model_type"] == "glm",
    }
    if experts:
        fields |= {"num_moe_experts": experts, "moe_router_topk": hf["num_experts_per_tok"]}
        fields |= {"moe_ffn_hidden_size": hf["moe_intermediate_size"], "moe_router_load_balancing_type": "none"}
        fields |= {"moe_router_pre_softmax": True}
    if "n_routed_experts" in hf:
        fields |= {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_num_groups": hf["n_group"],
            "moe_router_group_topk": hf["topk_group"],
            "moe_router_topk_scaling_factor": hf["routed_scaling_factor"],
            "moe_shared_expert_intermediate_size": hf["moe_intermediate_size"],
            "moe_layer_freq": [0] + [1] * (hf["num_hidden_layers"] - 1),
        }
    if latent:
        fields |= {name: hf[name] for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
        fields |= {"qk_head_dim": 8, "qk_pos_emb_head_dim": 8, "rope_type": "rope", "multi_latent_attention": True}
    config = (MLATransformerConfig if latent else TransformerConfig)(
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        init_method_std=0.1,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        **fields,
        **sizes,
    )
    chunks, models = sizes["virtual_pipeline_model_parallel_size"], []
    for chunk in range(chunks) if chunks else [None]:
        where = {"ignore_virtual": False, "vp_stage": chunk}
        block = get_gpt_decoder_block_spec(
            config, use_transformer_engine=False, normalization="RMSNorm", vp_stage=chunk
        )
        for layer in block.layer_specs if latent else ():
            layer.submodules.self_attention.submodules.core_attention = Attention
        model = GPTModel(
            config,
            block,
            hf["vocab_size"],
            64,
            pre_process=parallel_state.is_pipeline_first_stage(**where),
            post_process=parallel_state.is_pipeline_last_stage(**where),
            share_embeddings_and_output_weights=hf["tie_word_embeddings"],
            position_embedding_type="rope",
            rotary_percent=hf["rope_parameters"].get("partial_rotary_factor", 1.0),
            rotary_base=hf["rope_parameters"]["rope_theta"],
            parallel_output=False,
            vp_stage=chunk,
        )
        models.append(model.to(dtype))
    return config, models


def logits(models, tokens):
    """Stage after stage, in the order that megatron-core numbers their layers."""
    group, hidden = parallel_state.get_pipeline_model_parallel_group(), None
    causal = torch.ones(1, 1, tokens.shape[1], tokens.shape[1]).triu(1).bool()
    for model in models:
        for rank in dist.get_process_group_ranks(group):
            box = [None]
            if rank == dist.get_rank():
                model.set_input_tensor(hidden)
                result = model.eval()(tokens, torch.arange(tokens.shape[1])[None], causal)
                box = [result.detach()]
            dist.broadcast_object_list(box, rank, group)
            hidden = box[0]
    return hidden


def rank_file(iteration, sizes):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    for axis in ("pipeline", "expert"):
        index = getattr(parallel_state, f"get_{axis}_model_parallel_rank")()
        name += f"_{index:03}" * (sizes[f"{axis}_model_parallel_size"] > 1)
    return iteration / name / "model_optim_rng.pt"


def run(job):
    hf, dtype = json.loads(Path(job["model"], "config.json").read_text()), getattr(torch, job.get("dtype", "float32"))
    sizes = {
        "tensor_model_parallel_size": job.get("tp", 1),
        "pipeline_model_parallel_size": job.get("pp", 1),
        "virtual_pipeline_model_parallel_size": job.get("vpp"),
        "expert_model_parallel_size": job.get("ep", 1),
        "expert_tensor_parallel_size": job.get("etp", job.get("tp", 1)),
    }
    parallel_state.initialize_model_parallel(**sizes)
    tensor_parallel.get_cuda_rng_tracker().__class__.fork = lambda *_: contextlib.nullcontext()
    torch.manual_seed(0)
    config, models = build(hf, sizes, dtype)
    keys = [f"model{n}" for n in range(len(models))] if len(models) > 1 else ["model"]
    if "load" in job:
        saved = torch.load(rank_file(Path(job["load"], "iter_0000001"), sizes), weights_only=False)
        for key, model in zip(keys, models, strict=True):
            missing, unexpected = model.load_state_dict(saved[key], strict=False)
            assert not unexpected and all(name.endswith("_extra_state") for name in missing), (missing, unexpected)
    home, tokens = Path(job["save"]), torch.arange(3, 27)[None]
    file = rank_file(home / "iter_0000002", sizes)
    file.parent.mkdir(parents=True, exist_ok=True)
    args = argparse.Namespace(consumed_train_samples=2, params_dtype=dtype, backend=config.attention_backend, **sizes)
    saved = {"args": args, "iteration": 2, "checkpoint_version": 3.0}
    if "optimizer" in job:
        optimizer = train(config, models, job["optimizer"] == "distributed", file, job.get("bucket"))
        saved["optimizer"] = optimizer.state_dict()
    else:
        with torch.no_grad():
            torch.save(logits(models, tokens), home / f"logits-{dist.get_rank()}.pt")
    if form := job.get("torch_dist"):  # the same once more, in that format
        sharded = saved | {key: model.sharded_state_dict() for key, model in zip(keys, models, strict=True)}
        if "optimizer" in job:
            kind = {"distrib_optim_sharding_type": form}
            sharded["optimizer"] = optimizer.sharded_state_dict({key: sharded[key] for key in keys}, metadata=kind)
        (home / "dist").mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(sharded, str(home / "dist"))
    saved |= {key: model.state_dict_for_save_checkpoint() for key, model in zip(keys, models, strict=True)}
    for rank in range(dist.get_world_size()):  # replicas write the same file
        if rank == dist.get_rank():
            torch.save(saved, file)
        dist.barrier()
    (home / "latest_checkpointed_iteration.txt").write_text("2")
    dist.barrier()


def train(config, models, distributed, file, bucket):
    """Two steps on the gradient of half the starting weights' squares, so that each moment shows whose it is."""
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=distributed,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=bool(bucket),
        bucket_size=bucket,
    )
    wrapped = [DistributedDataParallel(config, settings, model) for model in models]
    options = {"bf16": config.bf16, "params_dtype": config.params_dtype, "use_distributed_optimizer": distributed}
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, weight_decay=0.0, clip_grad=0.0, **options), wrapped)
    gradients = {x: x.detach().float().clone() for model in models for x in model.parameters()}
    for _ in range(2):
        for weight, gradient in gradients.items():
            weight.main_grad.copy_(gradient)
        assert optimizer.step()[0]
    if distributed:
        optimizer.save_parameter_state(str(file.with_name("distrib_optim.pt")))
    return optimizer


def main(rank, number, job):
    dist.init_process_group("gloo", f"file://{sys.argv[2]}-{number}", rank=rank, world_size=4)
    run(job)


if __name__ == "__main__":
    for each in enumerate(json.loads(sys.argv[1])):  # in new processes, or the threads of gloo's groups pile up
        torch.multiprocessing.start_processes(main, each, nprocs=4, start_method="fork")
