"""Every option, once. The flags, the YAML keys, `--help` and the option reference are all made from these classes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from skylift.config.diffusion import DiffusionConfig
from skylift.config.option import option

Method = Literal[
    "sft", "pretrain", "dpo", "reward", "grpo", "dapo", "ppo", "distill", "diffusion", "diffusion-dpo", "flow-grpo"
]
DpoLoss = Literal["sigmoid", "ipo", "hinge", "simpo", "orpo", "kto"]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    files: tuple[str, ...] = option(
        (), "Training data: files, folders, globs, prepared stores, Megatron .bin/.idx sets or hf://OWNER/NAME."
    )
    weights: tuple[float, ...] = option(
        (), "How often each --data source is drawn, one number each. Default: every sample equally often.", least=0
    )
    weights_from: tuple[str, ...] = option((), "Other weights from a step on, as STEP=WEIGHT,WEIGHT.")
    max_rows: int | None = option(None, "Read only this many rows from the start of each source.", least=1)
    validation: float = option(
        0.0, "Hold out this share (below 1) or this many samples of each source for the validation loss.", least=0
    )
    columns: dict[str, str] = option({}, "Your names for standard columns, as in prompt=query completion=reply.")
    chat_template: str | None = option(
        None, "A Jinja file, or a model whose chat template to use. Default: the model's own."
    )
    system: str | None = option(None, "The system prompt of chats that have none.")
    thinking: bool | None = option(None, "The chat template's thinking switch, for rows that do not set it.")
    last_turn_only: bool = option(False, "Train on only the last answer of each chat.")
    documents: Literal["file", "paragraph", "line"] = option("file", "What one document is in a plain text file.")
    cross_document_attention: bool = option(False, "Let the documents in a window attend to each other.")
    fix_sub_seq_length: int | None = option(
        None, "Benchmark mode, which saves nothing: cut windows every N tokens, and not between documents.", least=2
    )
    encoding: str | None = option(None, "Encoding of text files, such as gbk. Default: detected.")
    on_error: Literal["stop", "skip"] = option("stop", "Stop at a bad row, or count it and go on.")
    cache: str | None = option(
        None, "Folder for tokenised data. Default: $SKYLIFT_CACHE, else ~/.cache/skylift.", free=True
    )
    workers: int | None = option(None, "Processes that tokenise. Default: one per core.", free=True, least=1)


@dataclass(frozen=True, kw_only=True)
class MediaConfig:
    processor: dict[str, Any] = option({}, "Options of the model's processor, such as do_image_splitting=false.")
    freeze: tuple[Literal["encoder", "projector", "language"], ...] = option((), "Parts of the model not to train.")
    encoder_lr: float | None = option(None, "The encoder's peak learning rate. Default: --lr.", above=0)
    projector_lr: float | None = option(None, "The projector's peak learning rate. Default: --lr.", above=0)
    together: bool = option(True, "In the shuffle, keep the samples of one image, video or sound together.")
    video_fps: float = option(2.0, "Frames to take from each second of a video.", above=0)
    video_frames: int = option(32, "Most frames to take from a video.", least=1)
    image_max_pixels: int | None = option(
        None, "Shrink a larger image to this many pixels, before the processor.", least=1
    )
    image_min_pixels: int | None = option(None, "Enlarge a smaller image to this many pixels.", least=1)
    video_max_pixels: int | None = option(None, "Shrink a video's larger frames to this many pixels.", least=1)
    video_min_pixels: int | None = option(None, "Enlarge a video's smaller frames to this many pixels.", least=1)
    limit: int = option(2**26, "Most pixels in an image or a frame. A row with more is bad.", least=1)
    urls: bool = option(False, "Fetch the media that rows name by an http or https URL.")
    chunk: int = option(1024, "Most tokens of media in one pass of the encoder.", free=True, least=1)


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    name: Literal["adamw", "muon"] = option(
        "adamw", "The optimizer. Muon takes the hidden matrices and leaves the rest to AdamW."
    )
    schedule: Literal["constant", "cosine", "linear", "wsd"] = option("cosine", "The learning rate after warm-up.")
    warmup: int = option(0, "Steps over which the learning rate rises to --lr.", least=0)
    warmup_share: float = option(0.0, "The warm-up as a share of the steps, rounded up.", least=0, most=1)
    decay_after: int | None = option(None, "Hold the rate at --lr through this step, and decay it from there.", least=0)
    min_lr: float = option(0.0, "The learning rate that the schedule decays to.", least=0)
    decay_share: float = option(0.1, "For wsd: the final share of the steps that decays.", above=0, most=1)
    weight_decay: float = option(0.0, "Decoupled weight decay, on matrices only.", least=0)
    clip: float = option(1.0, "Largest gradient norm; 0 turns clipping off.", least=0)
    beta1: float = option(0.9, "AdamW's decay of the mean.", least=0, below=1)
    beta2: float = option(0.999, "AdamW's decay of the variance.", least=0, below=1)
    eps: float = option(1e-8, "AdamW's epsilon.", above=0)
    states: Literal["fp32", "bf16", "int8"] = option(
        "fp32", "Type in which the optimizer keeps its moments between steps."
    )
    max_bad_steps: int = option(5, "Stop after this many non-finite or diverged steps in a row.", free=True, least=1)
    gradients: Literal["fp32", "bf16"] = option("fp32", "Type in which gradients add up over micro-batches.")

    def warmup_steps(self, steps: int) -> int:
        """The length of the warm-up in a run of `steps`."""
        return self.warmup or math.ceil(steps * self.warmup_share)


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = option(0, "Train a LoRA adapter of this rank; 0 trains every weight.", least=0)
    alpha: float | None = option(None, "The adapter's scale is alpha / rank. Default: twice the rank.", above=0)
    dropout: float = option(0.0, "Dropout on the adapter's input.", least=0, below=1)
    targets: tuple[str, ...] = option(
        (), "Names of the layers to adapt. Default: every linear layer and expert, but not the head or routers."
    )
    full: tuple[str, ...] = option((), "Names of modules to train in full beside the adapter, such as lm_head.")
    rslora: bool = option(False, "Rank-stabilised LoRA: the scale is alpha / sqrt(rank).")
    dora: bool = option(False, "DoRA: also train the length of each row of the adapted weights.")


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    aux_weight: float | None = option(
        None, "Weight of the experts' balancing loss. Default: the model's router_aux_loss_coef.", least=0
    )
    seq_aux_weight: float = option(
        0.0, "Weight of DeepSeek-V3's sequence-wise balancing loss, summed over the layers.", least=0
    )
    z_weight: float = option(0.0, "Weight of the routers' z-loss, summed over the layers.", least=0)
    bias_rate: float | None = option(
        None, "How far a router's balancing bias moves each step. Default: 0.001, or 0 under LoRA.", least=0
    )
    fix_router: bool = option(False, "Benchmark mode, which saves nothing: tokens take the experts in turn.")


@dataclass(frozen=True, kw_only=True)
class MtpConfig:
    layers: int = option(0, "Layers of multi-token prediction to train, each one token further ahead.", least=0)
    weight: float = option(0.1, "Weight of the mean loss of the multi-token-prediction layers.", above=0)


@dataclass(frozen=True, kw_only=True)
class DpoConfig:
    loss: DpoLoss | None = option(None, "The preference loss. Default: sigmoid on pairs, kto on yes/no labels.")
    beta: float | None = option(
        None,
        "Scale of the reward, or of orpo's odds ratio. Default: 0.1, 2 for simpo, 5000 for diffusion-dpo.",
        above=0,
    )
    label_smoothing: float = option(0.0, "For sigmoid and simpo: the chance that a label is wrong.", least=0, below=0.5)
    margin: float = option(0.5, "For simpo: the reward margin to reach (gamma).", least=0)
    desirable_weight: float = option(1.0, "For kto: weight of answers labelled yes.", above=0)
    undesirable_weight: float = option(1.0, "For kto: weight of answers labelled no.", above=0)
    sft_weight: float = option(
        0.0, "Weight of the chosen answer's mean cross-entropy, added to a pair's loss.", least=0
    )


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    teacher: str | None = option(None, "A model, or the URL of an OpenAI-style server with #MODEL if it has several.")
    divergence: Literal["forward", "reverse", "jsd"] = option(
        "forward", "KL(teacher || student), KL(student || teacher), or Jensen-Shannon."
    )
    beta: float = option(0.5, "For jsd: the teacher's share of the mixture.", above=0, below=1)
    temperature: float = option(1.0, "Divides the logits of both models, in the loss and in sampling.", above=0)
    on_policy: float = option(0.0, "Share of the samples whose last answer the student writes itself.", least=0, most=1)
    max_new_tokens: int = option(256, "Most tokens in an answer of the student's.", least=1)
    top_k: int | None = option(
        None,
        "Take only the teacher's likeliest tokens. A model's are cached. Default: all, or 20 from a server.",
        least=1,
    )
    tokenizer: str | None = option(None, "For a server: a model with its tokenizer, if that is not the student's.")

    @property
    def teacher_is_server(self) -> bool:
        return (self.teacher or "").startswith(("http://", "https://"))


@dataclass(frozen=True, kw_only=True)
class RlConfig:
    reward: tuple[str, ...] = option(
        (), "Rewards to add up: math, exact, format, length, model:MODEL, llm:URL or FILE.py:FUNCTION."
    )
    reward_weights: tuple[float, ...] = option((), "One number for each reward. Default: 1.")
    judge_prompt: str = option(
        "Grade how correct and helpful the answer is.", "For llm:URL: what the judge is to look for."
    )
    format: str = option(
        r"<think>.*</think>.+", "The regular expression that the format reward matches a whole answer to."
    )
    variant: Literal["grpo", "dr_grpo", "gspo", "rloo"] = option("grpo", "For grpo: the advantage and the ratio.")
    group_size: int | None = option(None, "Samples of each prompt. Default: 8, or 1 for ppo.", least=1)
    max_new_tokens: int = option(256, "Most tokens after the prompt.", least=1)
    temperature: float = option(1.0, "Of the sampling; 0 takes the likeliest token, and is not for training.", least=0)
    top_k: int = option(0, "Sample among this many likeliest tokens; 0 for all.", least=0)
    top_p: float = option(1.0, "Sample among the likeliest tokens that add up to this.", above=0, most=1)
    stop: tuple[str, ...] = option((), "Texts that end a turn, besides the model's stop tokens.")
    clip: float = option(0.2, "How far below 1 the policy's ratio may go.", above=0)
    clip_high: float | None = option(None, "How far above 1. Default: --rl.clip, or 0.28 for dapo.", above=0)
    kl: float = option(0.0, "Weight of the KL divergence from the starting model.", least=0)
    entropy: float = option(0.0, "Weight of the entropy bonus.", least=0)
    updates: int = option(1, "Passes over each rollout.", least=1)
    mini_batches: int = option(1, "Optimizer steps in each pass, each on a part of the prompts.", least=1)
    max_rounds: int = option(
        4, "For dapo: most batches to draw in a step, to find prompts whose rewards differ.", least=1
    )
    overlong: int | None = option(
        None, "For dapo: the last tokens before the limit, which cost up to 1. Default: a fifth of them.", least=0
    )
    critic: str | None = option(None, "For ppo: the model that the critic starts from. Default: --model.")
    critic_lr: float | None = option(None, "For ppo: the critic's peak learning rate. Default: --lr.", least=0)
    gamma: float = option(1.0, "For ppo: the discount for each token.", above=0, most=1)
    gae_lambda: float = option(0.95, "For ppo: GAE's lambda.", least=0, most=1)
    value_clip: float = option(0.2, "For ppo: how far a value may move on one rollout.", above=0)
    tools: tuple[str, ...] = option((), "Functions that the model may call, as FILE.py:FUNCTION.")
    env: str | None = option(None, "An environment with state, as FILE.py:CLASS. Its public methods are tools.")
    agent: str | None = option(None, "Plays each episode through an OpenAI-style server, as FILE.py:FUNCTION.")
    max_turns: int = option(4, "With tools or an environment: most turns of the model in an episode.", least=1)
    max_calls: int = option(64, "With an agent: most answers of the model in an episode.", least=1)
    timeout: float = option(
        30.0, "Seconds for one call of a reward or a tool, or for an agent between two calls.", free=True, above=0
    )
    workers: int | None = option(
        None,
        "Processes for rewards, tools, environments and agents, for each rank. Default: up to 8.",
        free=True,
        least=1,
    )
    staleness: int = option(0, "Generate this many steps ahead, while training goes on.", least=0)
    carry_over: int | None = option(
        None, "Most tokens that an episode samples in one step. An unfinished group goes on in the next.", least=1
    )
    correction_cap: float = option(2.0, "With staleness, carry-over or vLLM: the largest importance weight.", least=1)
    engine: Literal["builtin", "process", "vllm"] = option(
        "builtin", "What generates: this process, another one for each rank, or a vLLM server.", free=True
    )
    tp: int = option(
        1, "For builtin: ranks that share one generator, by tensor and expert parallelism.", free=True, least=1
    )
    server: str | None = option(
        None, "For vllm: the server's address, such as http://host:8000, or several with commas between.", free=True
    )
    replay: str | None = option(None, "Train on the saved rollouts of the run in this folder, and generate nothing.")
    replay_routing: bool = option(False, "Train each token on the experts that the sampler chose for it.")

    @property
    def is_off_policy(self) -> bool:
        """Whether samples may come from older weights or other kernels than the trainer's, and need weighting."""
        return bool(self.staleness or self.carry_over or self.engine == "vllm")


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    tp: int = option(1, "Ranks that divide each layer's heads and columns, and the vocabulary.", free=True, least=1)
    pp: int = option(1, "Ranks that divide the layers between them.", free=True, least=1)
    cp: int = option(1, "Ranks that divide each micro-batch's tokens.", free=True, least=1)
    ep: int = option(1, "Ranks that divide the experts. They are taken from the other axes but pp.", free=True, least=1)
    replicas: int = option(
        1, "Copies of the weights and optimizer. Each is sharded over the data-parallel ranks left.", free=True, least=1
    )
    cp_mode: Literal["ulysses", "ring", "hybrid"] = option(
        "ulysses", "How the ranks of --parallel.cp meet in attention.", free=True
    )
    pp_schedule: Literal["1f1b", "interleaved", "zero-bubble", "dualpipev"] = option(
        "1f1b", "The order in which the pipeline runs its micro-batches.", free=True
    )
    pp_chunks: int | None = option(
        None, "Stages on each rank, for interleaved and zero-bubble. Default: 2.", free=True, least=1
    )
    pp_layers: tuple[int, ...] = option(
        (), "Layers in each stage. Default: equal work, with the head counted.", free=True, least=1
    )
    timeout: float = option(600.0, "Seconds within which a dead or stuck rank ends the whole job.", free=True, least=10)
    ray: str | None = option(None, "Place the --nproc ranks on the Ray cluster at this address, or `auto`.", free=True)
    restarts: int = option(0, "How often to start the processes again after one has crashed.", free=True, least=0)
    async_tp: bool = option(
        False, "Overlap tensor parallel's collectives with its matmuls: async TP or MC2.", free=True
    )


@dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    recompute: Literal["auto", "none", "selective", "full"] = option(
        "auto", "Activation checkpointing. auto takes the least with which a sample fits.", free=True
    )
    recompute_layers: int | None = option(None, "Recompute only the first N layers. Default: all.", free=True, least=1)
    offload_activations: bool = option(False, "Keep activations in host memory until the backward pass.", free=True)
    offload_optimizer: bool = option(False, "Keep the optimizer's moments in host memory between steps.", free=True)
    mlp_chunk: int = option(0, "Run each dense MLP on this many tokens at a time; 0 runs it whole.", free=True, least=0)
    batches_per_gather: int = option(
        1, "Micro-batches that go through a block each time that FSDP gathers it.", free=True, least=1
    )


@dataclass(frozen=True, kw_only=True)
class QuantConfig:
    base: Literal["none", "nf4", "packed"] = option(
        "none",
        "Under LoRA, keep the frozen linear layers and experts in NF4, or packed as a release in integers has them.",
    )
    aware: Literal["none", "int8", "int4"] = option("none", "Train on weights rounded as --quant.export rounds them.")
    export: Literal["none", "int8", "int4"] = option(
        "none", "Also write the model with integer weights, to model-int8 or model-int4.", free=True
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: int = option(500, "Steps between checkpoints; 0 saves only at the end.", free=True, least=0)
    keep: int = option(2, "How many checkpoints to keep.", free=True, least=1)
    background: bool = option(True, "Write checkpoints while training goes on, from a copy in host memory.", free=True)
    export_every: int = option(
        0, "Steps between Hugging Face exports to exports/step-N; 0 writes none.", free=True, least=0
    )
    best: str | None = option(
        None, "Keep and export the step with the best value of this metric, such as eval_loss.", free=True
    )


@dataclass(frozen=True, kw_only=True)
class Config:
    """One training job. A group such as `optim` also takes a dict, and `data` a path or a list of paths."""

    model: str = option(
        "", "A folder, a LoRA adapter, a Hugging Face name, modelscope://OWNER/NAME or modelers://OWNER/NAME."
    )
    data: DataConfig = DataConfig()
    output: str = option("", "The folder to write.", free=True)
    overwrite: bool = option(False, "Delete the run that --output holds, and start anew.", free=True)
    fork: str | None = option(None, "Go on from this run or checkpoint, with its optimizer and data position.")
    fork_skip: int = option(0, "Samples that a fork passes over, such as those of a loss spike.", least=0)
    method: Method = option("sft", "What to train for.")
    loss: str | None = option(None, "Your own loss in place of the method's, as FILE.py:FUNCTION.")
    callbacks: tuple[str, ...] = option((), "Functions or classes to call after each step, as FILE.py:NAME.", free=True)
    steps: int | None = option(None, "Optimizer steps to take. Default: as many as --epochs needs.", least=1)
    epochs: float | None = option(None, "Passes over the data. Default: 1, unless --steps is given.", above=0)
    batch_size: int = option(16, "Samples in one optimizer step: chats, windows, pairs, prompts or pictures.", least=1)
    batch_ramp: tuple[int, ...] = option(
        (), "START INCREMENT SAMPLES: grow the batch from START to --batch-size over that many samples.", least=1
    )
    max_length: int | None = option(
        None,
        "Tokens in the longest sample, and in every window. Default: 2048, plus --rl.max-new-tokens for RL."
        " Never more than the model's limit.",
        least=2,
    )
    lr: float | None = option(
        None,
        "Peak learning rate. Default: 2e-5 (1e-6 for dpo and RL), ten times that under LoRA, 1e-3 from random weights.",
        least=0,
    )
    seed: int = option(0, "Decides the sample order, random weights and dropout.", least=0, below=2**63)
    shuffle: bool = option(True, "Shuffle the samples, anew in each epoch.")
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = option(
        "auto", "Type to compute in; trained weights stay fp32. auto takes bf16 where the hardware is faster at it."
    )
    dropout: bool = option(False, "Apply the dropout rates in the model's config.")
    neftune: float = option(0.0, "NEFTune's alpha: the size of noise on the embeddings. 5 is usual.", least=0)
    model_config: dict[str, Any] = option({}, "Fields of the model's config to override, as JSON or as NAME=VALUE.")
    indexer_weight: float = option(0.0, "Weight of the loss that trains a sparse indexer, such as GLM-5's.", least=0)
    allow_pickle: bool = option(False, "Load pytorch_model.bin weights, which are a pickle.", free=True)
    export_dtype: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto",
        "Type of the saved weights. auto: fp32 for an fp32 run or if a CPU chose the precision, else as the source.",
    )
    eval_data: tuple[str, ...] = option((), "Data for the validation loss.", free=True)
    eval_tasks: tuple[str, ...] = option(
        (), "Tasks of `skylift eval` to run with each validation, as NAME=PATH or NAME=PATH?shots=N,limit=N.", free=True
    )
    eval_every: int | None = option(
        None, "Steps between validations; the last step always has one. Default: 100.", free=True, least=1
    )
    eval_samples: int | None = option(
        None,
        "Held-out prompts to answer at each validation, for the report. Default: 3 in one process, else 0.",
        free=True,
        least=0,
        most=1000,
    )
    early_stop: int | None = option(
        None, "End after this many validations without a new best, and export the best.", free=True, least=1
    )
    micro_tokens: int | None = option(
        None,
        "Most tokens in one micro-batch; gradient accumulation follows from it. Default: chosen from free memory.",
        free=True,
        least=1,
    )
    share_prefixes: bool = option(True, "Compute the tokens that samples start with in common only once.", free=True)
    device: str = option("auto", "The kind of device to train on: auto, cpu, cuda or npu.", free=True)
    compile: bool | None = option(None, "Compile each block. Default: on a GPU.", free=True)
    nproc: int | None = option(
        None,
        "Processes to start on this machine, one for each device. Default: 1, or all on ModelArts.",
        free=True,
        least=1,
    )
    deterministic: bool = option(False, "Give the same bits each time on the same layout, at some cost.", free=True)
    profile: tuple[str, ...] = option((), "Steps to profile, such as 3 or 10-12.", free=True)
    record: tuple[str, ...] = option((), "Steps whose modules to record for `skylift compare`, such as 1-3.", free=True)
    wandb: str | None = option(None, "Also send the metrics to this Weights & Biases project.", free=True)
    swanlab: str | None = option(None, "Also send the metrics to this SwanLab project.", free=True)
    mlflow: str | None = option(None, "Also send the metrics to this MLflow experiment.", free=True)
    memory: MemoryConfig = MemoryConfig()
    quant: QuantConfig = QuantConfig()
    parallel: ParallelConfig = ParallelConfig()
    optim: OptimConfig = OptimConfig()
    lora: LoraConfig = LoraConfig()
    moe: MoeConfig = MoeConfig()
    mtp: MtpConfig = MtpConfig()
    dpo: DpoConfig = DpoConfig()
    distill: DistillConfig = DistillConfig()
    rl: RlConfig = RlConfig()
    media: MediaConfig = MediaConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @property
    def is_benchmark(self) -> bool:
        """Whether an option is set that spoils the training in order to time it. Such a run saves no weights."""
        return bool(self.moe.fix_router or self.data.fix_sub_seq_length)

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with `changes`, whose names may be dotted, as in `{"optim.warmup": 10}`."""
        from skylift.config import values

        return values.updated(self, changes)

    def refuse_changed(self, names: Iterable[str], reason: str) -> None:
        """Fail if one of these options or groups is set, with the message "--FLAG has no effect here: it `reason`"."""
        from skylift.config import changed

        changed.refuse_changed(self, names, reason)

    def warn_changed(self, names: Iterable[str], reason: str) -> None:
        """Like `refuse_changed`, but it prints the message as a warning and goes on."""
        from skylift.config import changed

        changed.warn_changed(self, names, reason)
