"""`skylift mindspeed`: models and losses are compared with plain transformers, and options with worked values."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

import skylift
import tiny
import tiny_media
from harness import metrics, mostly_slow
from skylift.config import yaml_file
from skylift.config.values import FIELDS
from skylift.console import printable
from skylift.data import megatron
from skylift.errors import SkyliftError
from skylift.mindspeed import entry_points, programs
from skylift.mindspeed.flags import Invocation, flag_table
from skylift.mindspeed.shell import Word

SIZES = "--num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --padded-vocab-size 272"
PLAIN = "--disable-bias-linear --position-embedding-type rope --normalization RMSNorm --norm-epsilon 1e-6"
TIED = f"{SIZES} {PLAIN} --group-query-attention --num-query-groups 2 --max-position-embeddings 2048"
LLAMA = f"{TIED} --swiglu --untie-embeddings-and-output-weights"
GLM4 = f"""{LLAMA} --spec mindspeed_llm.tasks.models.spec.gemma2_spec layer_spec --post-norm --use-glm-rope
    --rotary-percent 0.5 --add-qkv-bias --norm-epsilon 1.5625e-07"""
EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 16 --qk-layernorm"
BIASED = """--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 16 --n-shared-experts 1 --first-k-dense-replace 1
    --moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-load-balancing-type none"""
LATENT = f"""{LLAMA} {BIASED} --multi-latent-attention --qk-layernorm --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 8
    --qk-pos-emb-head-dim 8 --v-head-dim 8 --moe-router-topk-scaling-factor 2.5"""
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 500.0}
YARN_FLAGS = "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 512 --rotary-base 500"
# name: (the family of tiny.py, changes to its config, the flags)
MODELS = {
    "llama": ("llama", {}, LLAMA),
    "yarn": ("llama", {"rope_parameters": YARN}, f"{LLAMA} {YARN_FLAGS}"),
    "empty layers": ("llama", {}, f"{LLAMA} --num-layers 4 --noop-layers 0,3"),
    "qwen2": ("qwen2", {}, f"{TIED} --swiglu --add-qkv-bias"),
    "qwen3": ("qwen3", {"head_dim": 16}, f"{LLAMA} --qk-layernorm --kv-channels 16"),
    "seed_oss": ("seed_oss", {}, f"{LLAMA} --add-qkv-bias --model-type-hf seed-oss"),
    "glm4": ("glm4", {}, GLM4),
    "gemma2": (
        "gemma2",
        {},
        f"""{TIED} --gelu-tanh --post-norm --add-rmsnorm-offset --input-embeds-norm --interleave-sliding-window 7
        --attn-logit-softcapping 0.5 --output-logit-softcapping 2 --query-pre-attn-scalar 256""",
    ),
    "softmax of the chosen": ("qwen3_moe", {"norm_topk_prob": True}, f"{LLAMA} {EXPERTS}"),
    "softmax first": ("qwen3_moe", {}, f"{LLAMA} {EXPERTS} --moe-router-load-balancing-type softmax_topk"),
    "qwen3_next": (
        "qwen3_next",
        {},
        f"""{LLAMA} {EXPERTS} --n-shared-experts 1 --shared-expert-gate --full-attention-interval 2
        --add-rmsnorm-offset --no-enable-linear-qkv --partial-rotary-factor 0.25 --linear-key-head-dim 8
        --linear-value-head-dim 8 --linear-num-key-heads 2 --linear-num-value-heads 4""",
    ),
    "glm4_moe": ("glm4_moe", {}, f"{LLAMA} {BIASED} --rotary-percent 0.5 --norm-epsilon 1e-5"),
    "deepseek_v3": (
        "deepseek_v3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        f"{LATENT} {YARN_FLAGS} --rope-scaling-factor 4 --rope-scaling-mscale-all-dim 1",
    ),
    "glm5": (
        "glm5",
        {},
        f"""{LATENT} --enable-dsa-indexer --index-topk 8 --index-n-heads 32 --index-head-dim 16 --norm-epsilon 1e-5
        --model-type-hf glm5""",
    ),
}
RUN = "--train-iters 1 --global-batch-size 2 --seq-length 16 --lr 1e-3 --attention-dropout 0 --hidden-dropout 0"
TEXTS = ["the red kite", "over nine", "quiet hills lift", "a sky", "of kites and hills"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "text.jsonl", [{"text": text} for text in TEXTS])


def translate_command(program, text, running=False):
    return entry_points.translate_command([Word(word) for word in text.split()], Invocation(program, running=running))


def translation(program, text, running=False):
    flags, translations = translate_command(program, text, running)
    flags.check()
    return translations[-1]


def first_windows():
    tokens = [token for ids in tiny.tokenizer()(TEXTS)["input_ids"] for token in [*ids, tiny.END_OF_TEXT]]
    return torch.tensor(tokens[:32]).view(2, 16)


def translate(cli, path, text):
    """The options that the printed config sets, and all that was printed."""
    path.write_text(text)
    status, printed, errors = cli("translate", path)
    assert status == 0, errors
    (saved := path.with_name("translated.yaml")).write_text(printed)
    return yaml_file.load(saved), printed


@pytest.mark.parametrize("name", MODELS)
def test_flags_build_the_model_and_agree_with_its_checkpoint(name, tmp_path):
    family, changes, words = MODELS[name]
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "hf", family, **changes))
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    folder = translation("pretrain_gpt.py", f"{words} {RUN} --tokenizer-name-or-path words").options["model"]
    built = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    built.load_state_dict(reference.state_dict())
    tokens = torch.arange(20)[None] * 7
    assert type(built) is type(reference)
    torch.testing.assert_close(built(tokens, use_cache=False).logits, reference(tokens, use_cache=False).logits)
    flags, (loaded,) = translate_command("pretrain_gpt.py", f"{words} {RUN} --load hf")
    flags.check()
    assert "model_config" not in loaded.options
    assert not [note for note in flags.notes if "the model's" in note]


@pytest.mark.parametrize("apart", [False, True])
def test_documents_see_each_other_unless_told_not_to(apart, cli, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "hf", "llama"))
    words = f"{LLAMA} {RUN} --global-batch-size 1 --no-shuffle --load hf --save run --data-path text.jsonl"
    assert cli("mindspeed", "pretrain_gpt.py", *words.split(), *["--reset-attention-mask"] * apart)[0] == 0
    documents = [[*tiny.tokenizer()(text)["input_ids"], tiny.END_OF_TEXT] for text in TEXTS[:2]]
    window = (documents[0] + documents[1])[:16]
    pieces = [torch.tensor([x]) for x in ([window[:13], window[13:]] if apart else [window])]
    total = sum(model(x, labels=x).loss.item() * (x.numel() - 1) for x in pieces)
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(total / sum(x.numel() - 1 for x in pieces), rel=1e-5)


def test_random_weights_then_the_same_script_resumes(cli, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    words = f"{LLAMA} {RUN} --lr-decay-style constant --tokenizer-name-or-path words --data-path text.jsonl"
    for folder, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        command = f"{words} --load {folder} --save {folder} --train-iters {steps}"
        status, _, errors = cli("mindspeed", "pretrain_gpt.py", *command.split())
        assert status == 0, errors
    assert [x["loss"] for x in metrics(tmp_path / "parts")] == [x["loss"] for x in metrics(tmp_path / "whole")]
    assert metrics(tmp_path / "whole")[0]["loss"] == pytest.approx(math.log(272), abs=0.1)


@pytest.mark.parametrize("name", mostly_slow(["qwen3_5", "idefics3"], ["idefics3"]))
def test_random_weights_from_a_multimodal_folder_are_its_language_model(name, cli, tmp_path):
    expected = transformers.AutoConfig.from_pretrained(tiny_media.save(tmp_path / "vlm", name)).get_text_config()
    words = f"{RUN} --tokenizer-name-or-path vlm --data-path text.jsonl --save run"
    status, _, errors = cli("mindspeed", "pretrain_gpt.py", *words.split())
    assert status == 0, errors
    trained = transformers.AutoConfig.from_pretrained(tmp_path / "run/model").get_text_config()
    assert (trained.hidden_size, trained.num_hidden_layers) == (expected.hidden_size, expected.num_hidden_layers)
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(expected.vocab_size), abs=0.5)


def test_a_language_model_that_exists_only_inside_a_multimodal_one_needs_weights_or_sizes(tmp_path):
    tiny_media.save(tmp_path / "vlm", "qwen2_5_vl")
    words = f"{RUN} --tokenizer-name-or-path vlm --save run"
    with pytest.raises(SkyliftError, match=r"language model of \S*vlm on its own. Give --load, or --hidden-size"):
        translation("pretrain_gpt.py", words, running=True)
    assert translation("pretrain_gpt.py", f"{LLAMA} {words}", running=True).model_type == "llama"


def test_a_megatron_checkpoint_goes_on_at_its_step_unless_finetuned(cli, tmp_path):
    tiny.save(tmp_path / "hf", "llama")
    words = f"pretrain_gpt.py {LLAMA} {RUN} --data-path text.jsonl"
    for command in (
        f"{words} --load hf --save first",
        "convert_ckpt_v2.py --load-dir first --save-dir mcore",
        f"{words} --load mcore --save second --train-iters 2",
        f"{words} --load second --save second --train-iters 3",
        f"{words} --load mcore --save third --finetune",
    ):
        status, _, errors = cli("mindspeed", *command.split())
        assert status == 0, errors
    assert [[x["step"] for x in metrics(tmp_path / name)] for name in ("second", "third")] == [[2, 3], [1]]


def test_flags_that_differ_from_the_checkpoint(tmp_path):
    tiny.save(tmp_path / "hf", "llama")
    options = translation("pretrain_gpt.py", f"{LLAMA} {RUN} --load hf --num-layers 1 --rotary-base 5e5").options
    assert options["model_config"] == {"num_hidden_layers": 1, "rope_parameters": {"rope_theta": 5e5}}
    for words, message in {
        "--ffn-hidden-size 64": "--ffn-hidden-size: hf/config.json has intermediate_size 48, not 64",
        "--num-layers 3": "--num-layers: hf/config.json has num_hidden_layers 2, not 3",
        "--qk-layernorm": "--qk-layernorm: .*llama",
        "--rotary-percent 0.5": "--rotary-percent: .*whole heads",
        "--mtp-num-layers 1": "--mtp-num-layers: .*not llama",
        "--spec my.layers layer_spec": "--spec: it names code",
    }.items():
        with pytest.raises(SkyliftError, match=message):
            translation("pretrain_gpt.py", f"{LLAMA} {RUN} --load hf {words}")
    with pytest.raises(SkyliftError, match="holds no Hugging Face model"):
        translation("posttrain_gpt.py", f"{LLAMA} {RUN} --finetune --load typo --save run", running=True)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"optim.schedule": "linear", "optim.weight_decay": 0.01, "seed": 1234, "precision": "fp32"}),
        (
            "--train-iters 400 --lr-warmup-fraction 0.05 --save-interval 50",
            {"optim.warmup_share": 0.05, "checkpoint.keep": 8},
        ),
        ("--train-iters 400 --lr-decay-style WSD --lr-wsd-decay-iters 100", {"optim.decay_share": 0.25}),
        ("--data-path 3 a 1 b --split 90,6,4", {"data.weights": [3, 1], "data.validation": pytest.approx(0.1)}),
        (
            "--num-layers 8 --noop-layers 0,7 --pipeline-model-parallel-size 2 "
            "--num-layers-per-virtual-pipeline-stage 2",
            {"parallel.pp_layers": [1, 2, 2, 1], "parallel.pp_chunks": 2, "parallel.pp_schedule": "interleaved"},
        ),
        (
            f"{EXPERTS} --num-layers 6 --moe-aux-loss-coeff 0.01 --moe-tp-extend-ep --expert-model-parallel-size 2 "
            "--tensor-model-parallel-size 2",
            {"moe.aux_weight": pytest.approx(0.03), "parallel.ep": 4},
        ),
        (
            f"{MODELS['glm5'][2]} --mtp-num-layers 1 --mtp-loss-scaling-factor 0.3",
            {"mtp.layers": 1, "mtp.weight": 0.3, "indexer_weight": 1.0, "moe.bias_rate": 0.001},
        ),
        (
            f"{GLM4} --stage sft --lora-r 4 --lora-target-modules linear_proj linear_fc1",
            {"method": "sft", "lora.rank": 4, "lora.alpha": 32, "lora.targets": ["o_proj", "gate_up_proj"]},
        ),
        ("--stage dpo --dpo-loss-type ipo --dpo-beta 0.3", {"method": "dpo", "dpo.loss": "ipo", "dpo.beta": 0.3}),
        ("--bf16 --precision fp16 --optim.states int8", {"precision": "fp16", "optim.states": "int8"}),
    ],
    ids=["defaults", "warmup", "wsd", "data", "pipeline", "experts", "losses", "lora", "dpo", "ours"],
)
def test_training_options(words, expected):
    options = translation("pretrain_gpt.py", f"{LLAMA} {RUN} --load elsewhere {words}").options
    assert {key: options[key] for key in expected} == expected


def test_shared_indexers_pick_the_family_that_has_them():
    words = MODELS["glm5"][2].replace("--model-type-hf glm5", "--index-topk-freq 2")
    assert translation("pretrain_gpt.py", f"{words} {RUN} --load elsewhere").model_type == "glm_moe_dsa"


PIECES = "--reset-attention-mask --fix-sub-seq-length"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-reuse-quantized-weight", {"precision": "fp8"}),
        ("--bf16 --fp8-format hybrid --fp8-recipe tensorwise --no-use-gmm-fp8", {"precision": "fp8"}),
        ("--bf16 --fp8-recipe mxfp8 --recompute-in-advance --hccl-op-mode cp:6", {"precision": "bf16"}),
        (f"{EXPERTS} --fix-router --save-interval 5", {"moe.fix_router": True, "checkpoint.every": None}),
        ("--fix-router --save-interval 5", {"moe.fix_router": None, "checkpoint.every": 5}),
        (f"{PIECES} 16", {"data.fix_sub_seq_length": 16, "data.cross_document_attention": False}),
        (f"{PIECES} 17", {"data.fix_sub_seq_length": None}),
        (f"{PIECES} 8 --stage sft", {"data.fix_sub_seq_length": None}),
        ("--fix-sub-seq-length 8", {"data.fix_sub_seq_length": None, "output": "skylift-run"}),
    ],
    ids=["mxfp8", "tensorwise", "no format", "experts", "dense", "pieces", "too long", "sft", "no mask and no save"],
)
def test_fp8_and_benchmark_flags_apply_where_mindspeed_applies_them(words, expected):
    options = translation("pretrain_gpt.py", f"{LLAMA} {RUN} --load elsewhere {words}").options
    assert {key: options.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("program", "words", "message"),
    [
        ("pretrain_gpt.py", "--bf16 --fp8-format e4m3", "--fp8-format: .* not e4m3 with delayed"),
        ("pretrain_gpt.py", "--bf16 --fp8-format hif8 --fp8-recipe tensorwise", "not hif8 with tensorwise"),
        ("pretrain_gpt.py", "--fp16 --fp8-format e4m3 --fp8-recipe mxfp8", "give --bf16"),
        ("pretrain_gpt.py", "--bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather", "--fp8-param-gather"),
        ("pretrain_gpt.py", "--moe-router-dtype fp8", "--moe-router-dtype"),
        ("inference.py", f"{EXPERTS} --fix-router", "--fix-router"),
    ],
    ids=["delayed", "hif8", "fp16", "gather", "router", "inference"],
)
def test_maths_that_skylift_lacks_is_refused(program, words, message):
    with pytest.raises(SkyliftError, match=message):
        translation(program, f"{LLAMA} {RUN} --load elsewhere {words}")


def test_steps_are_counted_at_the_batch_size_that_holds():
    words = f"{LLAMA} --seq-length 16 --lr 1e-3 --load elsewhere --train-samples 96 --global-batch-size 2"
    cases = {"": 48, "--batch-size 8": 12, "--train-samples 1000 --batch-size 8": 125}
    assert {extra: translation("pretrain_gpt.py", f"{words} {extra}").options["steps"] for extra in cases} == cases
    alone = f"{LLAMA} --load elsewhere --train-samples 1000 --batch-size 8"
    assert translation("pretrain_gpt.py", alone).options["steps"] == 125


def test_a_ramp_and_a_schedule_in_samples_become_steps():
    words = f"{LLAMA} --seq-length 16 --lr 1e-3 --load elsewhere --global-batch-size 6 --rampup-batch-size 2 2 9"
    options = translation(
        "pretrain_gpt.py", f"{words} --train-samples 24 --lr-decay-samples 24 --lr-warmup-samples 10"
    ).options
    assert (options["batch_ramp"], options["steps"], options["optim.warmup"]) == ([2, 2, 9], 6, 4)  # 2, 2, 2, 4, 6, 6


@pytest.mark.parametrize("path", ["a.tsv", "a.ndjson", "a.jsonl.zstd", "A.JSON", "hf://o/n", "a_text_document", "a.v1"])
def test_rows_are_told_from_tokens_by_their_name(path):
    options = translation(
        "pretrain_gpt.py", f"{LLAMA} {RUN} --load elsewhere --data-path {path} --json-keys body"
    ).options
    assert options.get("data.columns") == (None if path.endswith(("document", "v1")) else {"text": "body"})


@pytest.mark.parametrize("form", mostly_slow(["raw", "preprocessed", "packed by MindSpeed"], ["raw"]))
def test_a_step_of_packs_keeps_its_tokens(form, cli, tmp_path):
    tiny.save(tmp_path / "hf", "llama")
    tiny.write_rows(tmp_path / "chats.jsonl", tiny.chat_rows(200))
    if form == "preprocessed":
        words = (
            "--input chats.jsonl --output-prefix chats --tokenizer-name-or-path hf --pack --neat-pack --seq-length 512"
        )
        assert (
            cli("mindspeed", "preprocess_data.py", *words.split(), "--handler-name", "AlpacaStyleInstructionHandler")[0]
            == 0
        )
    if form == "packed by MindSpeed":
        tokens = np.arange(4 * 512) % 256
        for name, values in {"input_ids": tokens, "labels": tokens, "attention_mask": tokens // 32 + 1}.items():
            megatron.write(tmp_path / f"chats_packed_{name}_document", values, np.arange(5) * 512, 2**20)
    words = f"{RUN} --seq-length 512 --neat-pack --load hf --save run --data-path chats{'.jsonl' * (form == 'raw')}"
    status, _, errors = cli("mindspeed", "posttrain_gpt.py", *words.split())
    assert status == 0, errors
    assert metrics(tmp_path / "run")[0]["tokens"] == pytest.approx(2 * 512, rel=0.2)


SCRIPT = f"""#!/bin/bash
touch ran
STAMP=$(touch ran)
IDLE="--num-experts 8"
ARGS="{LLAMA} {RUN}
    --use-flash-attn $EXTRA"
torchrun --nproc_per_node 1 --master_port 6000 pretrain_gpt.py $ARGS \\
    --load hf --data-path text.jsonl --save run --tensorboard-dir `touch ran`| tee log
"""


def test_a_translation_runs_nothing_and_trains_like_its_script(cli, tmp_path):
    _, printed = translate(cli, tmp_path / "launch.sh", SCRIPT)  # before there is a model to check the flags against
    assert not (tmp_path / "ran").exists()
    assert "line 4: the flags in $IDLE are given to no command" in " ".join(printed.replace("#", "").split())
    assert {word for word in SCRIPT.split() if word.startswith("--")} <= set(printed.split())
    tiny.save(tmp_path / "hf", "llama")
    assert cli("train", "translated.yaml")[0] == 0
    words = f"{LLAMA} {RUN} --load hf --data-path text.jsonl --save direct"
    assert cli("mindspeed", "pretrain_gpt.py", *words.split())[0] == 0
    assert metrics(tmp_path / "run")[0]["loss"] == metrics(tmp_path / "direct")[0]["loss"]


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        (
            SCRIPT.replace(
                "$EXTRA", "--moe-comm-aux-loss-coeff 0.1 --swigl --lr-warmup-init 0.0 --lr-wsd-decay-iters 3"
            ),
            [
                "line 6: --moe-comm-aux-loss-coeff: Skylift has no such loss",
                "Did you mean swiglu?",
                "--lr-wsd-decay-iters",
            ],
        ),
        (SCRIPT.replace("$EXTRA", "--squared-relu"), ["line 6: --squared-relu", "The nearest is llama"]),
        (SCRIPT.replace("$EXTRA", "--lr fast"), ["line 6: --lr", "must be a number"]),
        (SCRIPT.replace("$EXTRA", "--seed"), ["line 6: --seed needs a value"]),
        (SCRIPT.replace("\\\n", "\\ \n"), ["line 8: --load is cut off"]),
        ("python other.py", ["runs none of the programs"]),
    ],
    ids=["refused", "no family", "not a number", "no value", "cut off", "no entry"],
)
def test_faults_are_named_with_their_line(text, messages, cli, tmp_path):
    (tmp_path / "launch.sh").write_text(text)
    status, printed, errors = cli("mindspeed", "translate", "launch.sh")
    assert (status, printed) == (1, "")
    assert [message for message in ["launch.sh", *messages] if message not in errors] == []
    assert "--lr-warmup-init" not in errors


RL = """defaults: [{model: [small]}]
megatron_training: {model: small, stage: ray_dapo, global_batch_size: 8, train_iters: 5, data_path: p.jsonl, bf16: true}
actor_config: {lr: 1e-6, lr_decay_style: constant, load: weights, save: out, tensor_model_parallel_size: 2}
rl_config:
  {n_samples_per_prompt: 4, mini_batch_size: 2, max_prompt_length: 100, clip_higher_enable: true, clip_ratio_low: 0.15,
   clip_ratio_high: 0.3, overlong_buffer_enable: true, overlong_buffer: 10, filter_groups_enable: true,
   filter_groups_max_batches: 3, verifier_function: [acc_for_dapo], actor_resource: {num_npus: 2}}
generate_config: {gpu_memory_utilization: 0.4, sampling_config: {max_tokens: 50, top_k: -1, temperature: 0.9}}
"""
VERL = """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files="['a.parquet', 'b.parquet']" \\
  data.train_batch_size=64 data.max_response_length=100 actor_rollout_ref.model.path=weights \\
  actor_rollout_ref.actor.ppo_mini_batch_size=16 actor_rollout_ref.actor.use_kl_loss=True \\
  actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean actor_rollout_ref.rollout.n=5 \\
  +actor_rollout_ref.actor.fsdp_config.param_offload=True trainer.total_epochs=2 "$@"
"""
PPO = """algorithm: {adv_estimator: gae, lam: 0.9}
data: {train_files: a.parquet, val_files: null}
actor_rollout_ref: {model: {path: weights}, actor: {optim: {lr: 2e-6}}}
critic: {model: {path: scorer}, optim: {lr: 3e-5}}
reward_model: {enable: true, model: {path: scorer}}
"""
FSDP2 = """torchrun --nproc_per_node 8 --nnodes 2 train_fsdp2.py own.yaml --parallel.cp_size 2 \\
  --training.gradient_accumulation_steps 3 --data.dataset '{"file_name": "rows.json", "columns": {"prompt": "ask"}}'
"""


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "dapo.yaml",
            RL,
            {"method": "dapo", "batch_size": 8, "rl.group_size": 4, "rl.mini_batches": 4, "max_length": 150}
            | {"rl.clip": 0.15, "rl.clip_high": 0.3, "rl.overlong": 10, "rl.max_rounds": 3, "rl.reward": ("math",)}
            | {"rl.temperature": 0.9, "lr": 1e-6, "parallel.tp": 2, "model": "weights"},
        ),
        (
            "grpo.sh",
            VERL,
            {"method": "grpo", "data.files": ("a.parquet", "b.parquet"), "rl.mini_batches": 4, "rl.kl": 0.001}
            | {"rl.group_size": 5, "epochs": 2, "max_length": 612, "optim.schedule": "constant"},
        ),
        (
            "ppo.yaml",
            PPO,
            {"method": "ppo", "rl.critic": "scorer", "rl.critic_lr": 3e-5, "rl.gae_lambda": 0.9, "lr": 2e-6}
            | {"rl.reward": ("model:scorer",)},
        ),
        (
            "fsdp2.sh",
            FSDP2,
            {"batch_size": 2 * 3 * 8, "data.columns": {"instruction": "ask"}, "steps": 100, "optim.warmup_share": 0.03}
            | {"parallel.cp": 2, "optim.min_lr": 1e-6},
        ),
    ],
    ids=["mindspeed-rl", "verl script", "verl config", "fsdp2"],
)
def test_other_trainers(name, text, expected, cli, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "small.yaml").write_text("small: {rotary_base: 500, use_mcore_models: true}")
    training = {
        "output_dir": "out",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 9,
        "max_steps": 100,
    }
    (tmp_path / "own.yaml").write_text(yaml.dump({"model": {"model_name_or_path": "weights"}, "training": training}))
    tiny.save(tmp_path / "weights", "llama")
    options, printed = translate(cli, tmp_path / name, text)
    assert {key: options.get(key) for key in expected} == expected
    assert "yet to be put right" not in printed


@pytest.mark.slow
@pytest.mark.parametrize(("name", "text"), [("dapo.yaml", RL), ("grpo.sh", VERL)], ids=["mindspeed-rl", "verl"])
def test_translated_rl_trains(name, text, cli, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "small.yaml").write_text("small: {num_layers: 2}")
    tiny.save(tmp_path / "weights", "llama")
    tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": f"{n}+1", "ground_truth": str(n + 1)} for n in range(8)])
    options, _ = translate(cli, tmp_path / name, text)
    smaller = "--steps 1 --batch-size 4 --parallel.tp 1 --rl.max-new-tokens 12 --rl.workers 1 --precision fp32"
    status, _, errors = cli("train", "translated.yaml", "--data", "p.jsonl", "--output", "run", *smaller.split())
    assert status == 0, errors
    saved = yaml_file.load(tmp_path / "run" / "config.yaml")
    assert (saved["method"], saved["rl.group_size"]) == (options["method"], options["rl.group_size"])
    assert metrics(tmp_path / "run")[0]["completion_tokens"] > 0


def test_train_fsdp2(cli, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "hf", "llama"))
    training = {"stage": "pt", "max_steps": 1, "disable_shuffling": True, "per_device_train_batch_size": 9}
    data = {"dataset": {"file_name": "text.jsonl"}, "cutoff_len": 16}
    (tmp_path / "own.yaml").write_text(
        yaml.dump({"data": data, "training": training, "parallel": {"param_dtype": "fp32"}})
    )
    words = "--model.model_name_or_path hf --training.output_dir run --training.per_device_train_batch_size 2"
    status, _, errors = cli("mindspeed", "train_fsdp2.py", "own.yaml", *words.split(), "--optimization.use_flash_attn")
    assert status == 0, errors
    windows = first_windows()
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(model(windows, labels=windows).loss.item(), rel=1e-5)


def test_llama_factory_trains(cli, tmp_path):
    tiny.save(tmp_path / "hf", "llama")
    (tmp_path / "data").mkdir()
    tiny.write_rows(
        tmp_path / "data" / "own.jsonl", [{"q": x["prompt"], "a": x["completion"]} for x in tiny.chat_rows(12)]
    )
    info = {"file_name": "own.jsonl", "columns": {"prompt": "q", "response": "a"}}
    (tmp_path / "data" / "dataset_info.json").write_text(json.dumps({"own": info}))
    config = {"model_name_or_path": "hf", "stage": "sft", "do_train": True, "dataset": "own", "output_dir": "run"}
    config |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_train_epochs": 1.0}
    config |= {"learning_rate": 0.01, "warmup_ratio": 0.5, "lora_rank": 2, "lora_target": "q_proj,v_proj"}
    translate(cli, tmp_path / "lora.yaml", yaml.dump(config | {"max_samples": 8}))
    assert cli("train", "translated.yaml")[0] == 0
    assert [step["lr"] for step in metrics(tmp_path / "run")] == pytest.approx([0.005, 0.01, 0.01, 0.005])
    adapted = {name.split(".")[-3] for name in load_file(tmp_path / "run/model/adapter_model.safetensors")}
    assert adapted == {"q_proj", "v_proj"}
    (tmp_path / "lora.yaml").write_text(yaml.dump(config | {"use_galore": True}))
    errors = cli("mindspeed", "translate", "lora.yaml")[2]
    assert "use_galore: Skylift has no such method" in errors


def test_every_option_in_the_table_exists():
    assert {key for section in flag_table().values() for key in section.get("options", {}).values()} <= set(FIELDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("pretrain_gpt.py", f"{LATENT} {RUN} --load elsewhere --pipeline-model-parallel-size 2"),
        ("inference.py", "--load hf"),
        ("evaluation.py", "--load hf --task mmlu --task-data-path mmlu"),
        ("preprocess_data.py", "--input text.jsonl --tokenizer-name-or-path hf --output-prefix out"),
        ("convert_ckpt_v2.py", "--load-dir hf --save-dir out"),
        ("train_fsdp2.py", "--model.model_name_or_path hf"),
    ],
    ids=lambda value: value[:12],
)
def test_no_value_of_any_flag_crashes(entry, words, tmp_path):
    tiny.save(tmp_path / "hf", "llama")
    sections = programs.SECTIONS[programs.RUNNABLE[entry]]
    rows = [flag_table()[section] for section in sections]
    names = [name for row in rows for kind in ("options", "fields") for name in row.get(kind, ())]
    names += [name for row in rows for text in row["derived"].values() for name in text.split()]
    outcomes = set()
    for name in names:
        for value in ("", "0", "-1", "0.5", "x", "1 2"):
            try:
                flags, _ = translate_command(entry, f"{words} --{name} {value}")
                outcomes |= {each.status for each in flags.translations()}
            except SkyliftError:
                outcomes.add("error")
    assert {"mapped", "error"} <= outcomes


def walk_through(folder, run, layout=""):
    """GLM-4's six scripts, with the older converter."""
    tiny.save(folder / "hf", "glm4")
    tiny.write_rows(
        folder / "alpaca.jsonl", [{"instruction": "a", "input": "b", "output": "c", "text": x} for x in TEXTS]
    )
    for split in ("dev", "test"):
        (folder / "mmlu" / split).mkdir(parents=True)
        (folder / "mmlu" / split / f"algebra_{split}.csv").write_text("".join(f"{n}+0,{n},7,8,9,A\n" for n in range(5)))
    old = "convert_ckpt.py --model-type-hf glm4 --post-norm --model-type GPT --use-mcore-models --params-dtype bf16"
    model = f"{GLM4} --tokenizer-type PretrainedFromHF --tokenizer-name-or-path hf --micro-batch-size 1 {layout}"
    run(f"""{old} --load-model-type hf --save-model-type mg --target-tensor-parallel-size 2
        --target-pipeline-parallel-size 2 --load-dir hf --save-dir mcore --tokenizer-model hf/tokenizer.json""")
    run("./preprocess_data.py --input alpaca.jsonl --tokenizer-name-or-path hf --output-prefix alpaca --workers 1")
    run(f"""pretrain_gpt.py {model} {RUN} --no-shuffle --load mcore --save trained --data-path alpaca_text_document
        --split 100,0,0 --use-flash-attn --use-distributed-optimizer --no-load-optim --eval-iters 0""")
    answer = run(f"inference.py {model} --load trained --task greedy --max-new-tokens 6")
    table = run(f"evaluation.py {model} --load trained --task mmlu --task-data-path mmlu/test --max-new-tokens 1")
    run(f"{old} --load-model-type mg --save-model-type hf --load-dir trained --save-dir hf")
    run("convert_ckpt_v2.py --load-model-type mg --save-model-type hf --load-dir mcore --save-dir again")

    assert len(list((folder / "mcore").glob("iter_*/mp_rank_0[01]_00[01]"))) == 4
    first, again, last = (transformers.AutoModelForCausalLM.from_pretrained(x) for x in ("hf", "again", "hf/mg2hf"))
    torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)
    tokenizer, windows = tiny.tokenizer(), first_windows()
    assert metrics(folder / "trained")[0]["loss"] == pytest.approx(first(windows, labels=windows).loss.item(), rel=1e-5)
    assert last(windows, labels=windows).loss < first(windows, labels=windows).loss
    prompt = tokenizer("how are you?", return_tensors="pt")["input_ids"]
    greedy = tokenizer.decode(last.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :])
    assert answer == printable(f"> how are you?\n{greedy}\n")
    assert [line.split()[:2] for line in table.splitlines()[1:]] == [["mmlu", "5"]]


def test_glm4_walk_through(cli, tmp_path):
    def run(command):
        status, printed, errors = cli("mindspeed", *command.split())
        assert status == 0, errors
        return printed

    walk_through(tmp_path, run)


@pytest.mark.slow
def test_glm4_walk_through_under_torchrun(cli, tmp_path):
    def run(command):
        if command.startswith(("convert", "./preprocess")):
            return cli("mindspeed", *command.split())[1]
        torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        words = [sys.executable, "-m", *f"{torchrun} -m skylift mindspeed {command}".split()]
        variables = os.environ | {"PYTHONPATH": str(Path(skylift.__file__).parents[1])}
        done = subprocess.run(words, capture_output=True, text=True, env=variables, timeout=150)
        assert done.returncode == 0, done.stderr
        return done.stdout

    walk_through(tmp_path, run, "--tensor-model-parallel-size 2")
