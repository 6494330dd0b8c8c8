# How each flag is translated, in sections that each entry point combines. A flag that is in none of them is refused.
#
#   options    flag: the Skylift option that takes its value as it is
#   fields     flag: the field of the model's config that does, in each family's spelling
#   derived    what the Python code works out: the flags that it reads for that
#   unneeded   the reason: flags
#   refused    the reason: flags, each with the values (=a|b) that do no harm; false does none unless others are named
#   aliases    an older name: the present one
#
# Underscores count as hyphens, and `*` stands for any text. The first section that names a flag decides.

launcher:
  derived:
    nproc: torchrun.nproc-per-node torchrun.local-worker-num torchrun.num-processes torchrun.config-file
  unneeded:
    it is the launcher's, and stays with it: torchrun.* local-rank

model:
  fields:
    hidden-size: hidden_size
    num-attention-heads: num_attention_heads
    norm-epsilon: rms_norm_eps
    num-experts: n_routed_experts num_experts num_local_experts
    num-zero-experts: zero_expert_num
    moe-ffn-hidden-size: expert_ffn_hidden_size moe_intermediate_size intermediate_size
    moe-router-topk: moe_topk num_experts_per_tok
    moe-input-jitter-eps: input_jitter_noise router_jitter_noise
    q-lora-rank: q_lora_rank
    kv-lora-rank: kv_lora_rank
    qk-head-dim: qk_nope_head_dim
    qk-pos-emb-head-dim: qk_rope_head_dim
    v-head-dim: v_head_dim
    index-n-heads: index_n_heads
    index-head-dim: index_head_dim
    index-topk: index_topk
    linear-key-head-dim: linear_key_head_dim
    linear-value-head-dim: linear_value_head_dim
    linear-num-key-heads: linear_num_key_heads
    linear-num-value-heads: linear_num_value_heads
    mamba-d-conv: linear_conv_kernel_dim
    query-pre-attn-scalar: query_pre_attn_scalar
    attn-logit-softcapping: attn_logit_softcapping
    output-logit-softcapping: final_logit_softcapping
    interleave-sliding-window: sliding_window
    sliding-window: sliding_window
    sliding-window-size: sliding_window
    hc-mult: hc_mult
    hc-eps: hc_eps
    hc-sinkhorn-iters: hc_sinkhorn_iters
    o-groups: o_groups
    o-lora-rank: o_lora_rank
    swiglu-limit: swiglu_limit
  derived:
    model: load tokenizer-name-or-path tokenizer-model hf-cfg-dir exit-on-missing-checkpoint lora-load
    the model's family: >
      model-type-hf spec swiglu gelu-tanh squared-relu normalization disable-bias-linear add-qkv-bias add-dense-bias
      add-output-layer-bias qk-layernorm post-norm use-glm-rope add-rmsnorm-offset input-embeds-norm
      position-embedding-type use-rotary-position-embeddings multi-latent-attention enable-dsa-indexer enable-mhc
      kv-compress moe-router-enable-expert-bias moe-router-score-function shared-expert-gate no-enable-linear-qkv
      enable-mla-scale-q-lora enable-mla-scale-kv-lora
    the model's layers: >
      num-layers noop-layers first-k-dense-replace moe-layer-freq full-attention-interval index-topk-freq
      index-skip-topk-offset compress-ratios n-hash-layers
    the model's sizes: >
      ffn-hidden-size kv-channels group-query-attention num-query-groups vocab-size padded-vocab-size
      untie-embeddings-and-output-weights n-shared-experts moe-shared-expert-intermediate-size
    the model's routers: >
      moe-router-load-balancing-type moe-router-num-groups moe-router-group-topk moe-router-topk-scaling-factor
      norm-topk-prob moe-router-pre-softmax
    the model's positions: >
      max-position-embeddings rotary-base rotary-percent partial-rotary-factor rope-scaling-type rope-scaling-factor
      rope-scaling-mscale rope-scaling-mscale-all-dim rope-scaling-original-max-position-embeddings beta-fast beta-slow
      original-max-position-embeddings low-freq-factor high-freq-factor long-factor short-factor long-mscale
      short-mscale longrope-freqs-type compress-rope-theta rope-factor original-seq-len
    the model's random weights: init-method-std
    the model's dropout: attention-dropout hidden-dropout
  unneeded:
    the model's code comes from transformers: use-mcore-models transformer-impl mtp-spec model-type
    the vocabulary needs no padding: make-vocab-size-divisible-by pad-vocab-size-to
  refused:
    no model of transformers is built this way: >
      fc-type geglu openai-gelu no-post-layer-norm embedding-multiplier-scale=1 output-multiplier-scale scale-emb
      scale-depth dim-model-base cla-share-factor=1 share-kvstates input-jitter mamba-expand=1 mamba-d-ssm
      square-alibi-mask fill-neg-inf alibi-fusion-attn-type rotary-interleaved apply-layernorm-1p attention-bias
      apply-residual-connection-post-layernorm shared-expert-gate-output-dimension=1 dynamic-factor=1 next-tockens=0
      hybrid-* use-legacy-models
    Skylift's routers drop no token and choose by their scores: >
      moe-expert-capacity-factor moe-pad-expert-input-to-capacity moe-token-drop-policy fix-router
    give --index-topk-freq, or let the checkpoint's config say it: index-topk-pattern
    the indexer runs in the model's own precision: indexer-qk-quant-scheme scale-fmt
  aliases:
    moe-intermediate-size: moe-ffn-hidden-size
    multi-head-latent-attention: multi-latent-attention
    qk-rope-head-dim: qk-pos-emb-head-dim
    qk-nope-head-dim: qk-head-dim
    n-group: moe-router-num-groups
    topk-group: moe-router-group-topk
    routed-scaling-factor: moe-router-topk-scaling-factor
    rope-scaling-beta-fast: beta-fast
    rope-scaling-beta-slow: beta-slow
    model-name-or-path: tokenizer-name-or-path

megatron:
  options:
    seq-length: max_length
    seed: seed
  derived:
    precision: bf16 fp16
  unneeded: &speed
    Skylift picks its own fused kernels: >
      use-fused-* use-flash-attn use-sparse-flash-attn use-triton-* no-*-fusion *-fusion moe-grouped-gemm shape-order
      coc-* use-ascend-coc use-ascend-mc2 use-mc2 mla-fa-* mla-mm-split enable-mla-absorb apply-rope-no-in-complex
      no-use-sparse-c8-indexer mamba-chunk-size use-kv-cache jit-compile sparse-mode padded-base-length
      megatron-cp-in-bnsd no-persist-layer-norm output-layer-slice-num te-* attention-backend
    Skylift arranges its own communication: >
      overlap-* *-overlap *-overlap-comm moe-permutation-async-comm moe-token-dispatcher-type distributed-backend
      disable-gloo-group sequence-parallel cp-window-size kv-head-repeat-before-uly-alltoall broadcast
      enable-share-memory no-shared-storage attention-mask-type cp-attention-mask-type expert-tensor-parallel-size
      tp-2d tp-x tp-y ulysses-degree-in-cp no-overlap-* ddp-* hccl-op-mode hccl-group-buffer
      hccl-group-buffer-adaptive hccl-ep-group-buffer-adaptive-factor
    the optimizer is always sharded, and keeps fp32 state unless --optim.states says int8: >
      use-distributed-optimizer reuse-fp32-param o2-optimizer o2-gradient accumulate-allreduce-grads-in-fp32
      use-torch-fsdp2 use-custom-fsdp
    each family decides what it computes in fp32: >
      attention-softmax-in-fp32 input-layernorm-in-fp32 rmsnorm-weight-in-fp32 init-norm-weight-in-fp32
      router-gating-in-fp32 topk-softmax-in-fp32 moe-revert-type-after-topk
    micro-batches are cut from free memory, and are not padded: >
      micro-batch-size evaluation-batch-size max-batch-size no-pad-to-seq-lengths variable-seq-lengths
      tokenizer-padding-side no-create-attention-mask-in-dataloader
    logits are always computed in chunks: loss-compute-mode loss-chunk-size mtp-mem-efficient-logits
    Skylift manages memory itself: >
      manual-gc* moe-zero-memory* mla-zero-memory mla-swap-core-attn-out recompute-mla-up-proj swap-optimizer-times
      empty-unused-memory-level enable-recompute-layers-per-pp-rank recompute-*-num-layers
    it changes only when a pipeline recomputes: recompute-in-advance recompute-in-bubble
    the fast tokenizer of the model's folder is used: tokenizer-type tokenizer-not-use-fast
    Hugging Face and Megatron weights are both read, and the result is a Hugging Face folder: >
      ckpt-format enable-hf2mg-convert enable-mg2hf-convert only-convert-last-checkpoint mg-save-dir hf-save-dir
      auto-detect-ckpt-format
    every step goes to metrics.jsonl and to TensorBoard in the run folder: >
      log-* tensorboard-* use-wandb wandb-* timing-log-* no-one-logger
    Skylift runs no profiler: profile profile-*
  refused:
    a router computes in its family's own precision: moe-router-dtype=fp32|fp64

training:
  options:
    save: output
    train-iters: steps
    global-batch-size: batch_size
    lr: lr
    weight-decay: optim.weight_decay
    clip-grad: optim.clip
    adam-beta1: optim.beta1
    adam-beta2: optim.beta2
    adam-eps: optim.eps
    save-interval: checkpoint.every
    workers: data.workers
    tensor-model-parallel-size: parallel.tp
    pipeline-model-parallel-size: parallel.pp
    context-parallel-size: parallel.cp
    expert-model-parallel-size: parallel.ep
    npu-deterministic: deterministic
    swap-optimizer: memory.offload_optimizer
    swap-attention: memory.offload_activations
    mtp-num-layers: mtp.layers
  derived:
    method: stage is-instruction-dataset is-pairwise-dataset
    steps: train-samples
    data: data-path train-data-path
    data.columns: handler-name json-keys map-keys
    data.chat_template: prompt-type enable-thinking
    data.cross_document_attention: reset-attention-mask reset-position-ids append-eod
    validation: split valid-data-path eval-interval eval-iters
    batch_size: pack neat-pack
    shuffle: no-shuffle
    the mean of the loss: calculate-per-token-loss
    optim.name: optimizer
    optim.schedule: lr-decay-style lr-decay-iters lr-wsd-decay-iters lr-wsd-decay-style
    optim.min_lr: min-lr
    optim.warmup: lr-warmup-iters lr-warmup-fraction
    where the run starts: finetune
    parallel.pp_layers: num-layer-list
    parallel.pp_schedule: num-layers-per-virtual-pipeline-stage schedules-method
    parallel.cp_mode: context-parallel-algo
    parallel.ep: moe-tp-extend-ep
    parallel.timeout: distributed-timeout-minutes
    memory.recompute: >
      recompute-granularity recompute-method recompute-num-layers recompute-activation-function recompute-norm
      recompute-activations
    lora: lora-target-modules lora-r lora-alpha
    the experts' balancing: moe-aux-loss-coeff seq-aux moe-router-bias-update-rate
    moe.z_weight: moe-z-loss-coeff
    batch_ramp: rampup-batch-size
    the schedule, in steps: lr-decay-samples lr-warmup-samples
    mtp.weight: mtp-loss-scaling-factor
    indexer_weight: indexer-loss-coeff
    dpo: dpo-loss-type dpo-beta dpo-label-smoothing ref-model pref-ftx
    precision: fp8-format fp8-recipe no-use-gmm-fp8
    moe.fix_router: fix-router
    data.fix_sub_seq_length: fix-sub-seq-length
  unneeded:
    Skylift quantises a weight each time that it is used, to the same values: fp8-reuse-quantized-weight
    a run resumes from its own folder, with its optimizer and its place in the data: >
      no-load-optim no-load-rng no-save-optim no-save-rng use-checkpoint-opt-param-scheduler
      override-opt-param-scheduler async-save refer-model-iter
    fp16 finds its own loss scale, and bf16 needs none: >
      initial-loss-scale min-loss-scale loss-scale loss-scale-window hysteresis
    a step that is not finite is always skipped: no-check-for-nan-in-loss-and-grad
    Skylift has its own loader and cache, and its epochs run into each other: >
      num-workers dataloader-type padded-samples full-shuffle-instruction-dataset overwrite-cache data-cache-path
      no-mmap-bin-files output-prefix pad-to-multiple-of dataset-additional-keys
    a LoRA run saves its adapter alone: lora-ckpt-filter lora-register-forward-hook
    with one more predicted token there is nothing to share: index-share-for-mtp-iteration
  refused:
    Skylift has no such loss: >
      moe-device-level-aux-loss-coeff=0 moe-comm-aux-loss-coeff=0 use-global-aux-loss eod-mask-loss
    Skylift has no such schedule: >
      lr-warmup-init=0 start-weight-decay end-weight-decay
      weight-decay-incr-style=constant decoupled-lr decoupled-min-lr apply-wd-to-qk-layernorm
    Skylift's Muon has fixed settings: muon-*
    Skylift has no LU-LoRA: lu-lora-*
    use --lora.full with the module's name in transformers: lora-modules-to-save
    Skylift's low-precision formats are not these. See --precision, --optim.states and --quant.aware: >
      fp8-* qat-* quant-states quant-grads
    Skylift recovers by starting again from a checkpoint. See --parallel.restarts: >
      enable-high-availability enable-hbmfault-repair enable-worker-reboot distributed-optimizer-no-replica
      enable-elastic-training
    stop the run with SIGTERM, at which it saves: exit-interval exit-duration-in-mins
    Skylift cannot do this: >
      layerwise-disaggregated-training data-obfuscation obf-seed-content load-checkpoint-loosely mock-data skip-train
      no-cut-token cut-max-seqlen test-data-path
    rows are rendered by the model's own template. See --data.chat-template: &templates
      prompt-type-path reasoning-effort drop-thinking=true
  aliases:
    use-deter-comp: npu-deterministic
    deterministic-mode: npu-deterministic
    swap-layer-input: swap-attention

inference:
  options:
    max-new-tokens: rl.max_new_tokens
    temperature: rl.temperature
    top-k: rl.top_k
    top-p: rl.top_p
  derived:
    the commands to run: task
    data.chat_template: prompt-type hf-chat-template no-chat-template enable-thinking
    rl.stop: add-eos-token
  unneeded: &alone
    the model runs whole, on one device: >
      tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size expert-model-parallel-size
      num-layer-list num-layers-per-virtual-pipeline-stage
    an adapter knows its own shape: lora-r lora-alpha lora-target-modules
    a chat keeps every turn that fits --seq-length: history-turns max-length
  refused:
    rows are rendered by the model's own template. See --data.chat-template: *templates

evaluation:
  derived:
    --task and --data: task task-data-path
    --limit: max-eval-samples
    --max-new-tokens: max-new-tokens
    --allow-code: allow-code
    --shots: shots
    --output: output
    the prompts: >
      prompt-type hf-chat-template no-chat-template enable-thinking alternative-prompt eval-language origin-postprocess
  unneeded:
    <<: *alone
    answers are scored by likelihood, or generated greedily: temperature top-k top-p greedy
  refused:
    skylift eval has one prompt for each task: instruction-template chain-of-thought prompt-type-path

preprocess:
  options:
    input: data.files
    workers: data.workers
  derived:
    model: tokenizer-name-or-path tokenizer-model
    --output: output-prefix
    data.columns: handler-name json-keys map-keys
    data.chat_template: prompt-type enable-thinking
    the end of each document: append-eod
    packing: pack neat-pack seq-length
  unneeded:
    the fast tokenizer of the model's folder is used: tokenizer-type tokenizer-not-use-fast
    the vocabulary needs no padding: make-vocab-size-divisible-by pad-vocab-size-to
    files are streamed, on all workers, and nothing is cached: >
      log-interval overwrite-cache cache-dir streaming n-subs dataset-impl
    rows keep their order: seed
  refused:
    Skylift reads whole documents from files, and mixes sources when it trains: >
      split-sentences keep-newlines datasets interleave-probs mix-strategy=concat dataset-dir hf-datasets-params
      script-data-dir merge-group-keys max-samples pad-to-multiple-of=1
    RL and reward training read the source file, so give that to --data: dataset-additional-keys reward-tokens
    give --tokenizer-name-or-path a folder with a tokenizer.json: vocab-file merge-file
    rows are rendered by the model's own template. See --data.chat-template: *templates

convert:
  derived:
    --model: load-dir
    --lora: lora-load
    --output: save-dir
    --to: load-model-type save-model-type
    --config: hf-cfg-dir hf-dir tokenizer-model
    --keep-adapter: save-lora-to-hf
    --tp: target-tensor-parallel-size
    --pp: target-pipeline-parallel-size
    --ep: target-expert-parallel-size
    --etp: expert-tensor-parallel-size
    --vpp: num-layers-per-virtual-pipeline-stage num-layers
    --dualpipev: schedules-method
    --pp-layers: num-layer-list
    --noop-layers: noop-layers
    --mtp-layers: mtp-num-layers
    --grouped-gemm: moe-grouped-gemm
    --tp-extend-ep: moe-tp-extend-ep
    --mla-mm-split: mla-mm-split
    --transformer-engine: transformer-impl
  unneeded:
    the source's own files say it: >
      model-type-hf model-type spec post-norm add-qkv-bias add-dense-bias use-mcore-models first-k-dense-replace
      source-*-parallel-size lora-r lora-alpha lora-target-modules
    weights keep their type: params-dtype
    a shard is converted at a time: save-layer-by-layer
  refused:
    only Megatron's torch format is written: ckpt-format=torch

trainer: # what train_fsdp2.py and LLaMA-Factory share with the Trainer of transformers
  options:
    model-name-or-path: model
    output-dir: output
    cutoff-len: max_length
    learning-rate: lr
    seed: seed
    weight-decay: optim.weight_decay
    adam-beta1: optim.beta1
    adam-beta2: optim.beta2
    adam-epsilon: optim.eps
    max-grad-norm: optim.clip
    save-steps: checkpoint.every
    save-total-limit: checkpoint.keep
    preprocessing-num-workers: data.workers
    val-size: data.validation
    max-samples: data.max_rows
    mask-history: data.last_turn_only
    default-system: data.system
    tp-size: parallel.tp
    ep-size: parallel.ep
    cp-size: parallel.cp
  derived:
    method: stage
    model: tokenizer-name-or-path train-from-scratch
    data: dataset eval-dataset dataset-dir
    data.weights: mix-strategy interleave-probs
    data.chat_template: template enable-thinking
    data.cross_document_attention: reset-attention-mask append-eod
    batch_size: per-device-train-batch-size gradient-accumulation-steps packing neat-packing fsdp-size
    steps: max-steps num-train-epochs
    shuffle: disable-shuffling
    optim.name: optimizer use-muon
    optim.schedule: lr-scheduler-type min-lr
    optim.warmup: warmup-ratio warmup-steps
    memory.recompute: recompute
    parallel.cp_mode: cp-type
    the mean of the loss: calculate-per-token-loss
  unneeded:
    <<: *speed
    the model's code comes from transformers, and never from its folder: >
      trust-remote-code model-id init-model-with-meta-device use-fast-tokenizer low-cpu-mem-usage
    Skylift has its own loader and cache, and its epochs run into each other: >
      overwrite-cache cache-dir streaming buffer-size preprocessing-batch-size dataloader-* data-shared-file-system
      data-manager-type create-attention-mask-in-dataloader per-device-eval-batch-size
    a run resumes from its own folder, and always exports a Hugging Face model: >
      overwrite-output-dir save-only-model save-async save-epochs save-hf-weights save-strategy
    the run folder has the metrics of every step: logging-* plot-loss report-to run-name use-swanlab swanlab-*
    Skylift reads the hub's own login: hf-hub-token ms-hub-token om-hub-token
  refused:
    a run resumes from its own folder, or with --fork from another Skylift run's. Give other weights as the model: >
      resume-from-checkpoint
    Skylift supervises every assistant turn, as the model's own template renders it: >
      train-on-prompt tool-format ignore-pad-token-for-loss=true
    change the tokenizer and the embeddings in the model's folder first: >
      resize-vocab split-special-tokens add-tokens add-special-tokens new-special-tokens-config init-special-tokens
    download that revision, and give its folder: model-revision=main
    give the source files, which Skylift tokenises into its own cache: tokenized-path
  aliases:
    lr: learning-rate
    optim: optimizer
    tensor-model-parallel-size: tp-size
    expert-model-parallel-size: ep-size
    context-parallel-size: cp-size
    gradient-checkpointing: recompute

fsdp2:
  options:
    deterministic: deterministic
    max-new-tokens: rl.max_new_tokens
  derived:
    precision: param-dtype quant-recipe-name
    validation: split
    indexer_weight: indexer-loss-coeff
    moe.aux_weight: router-aux-loss-coef
    rl.temperature: do-sample
    moe.fix_router: fix-router
  unneeded:
    Skylift plans the sharding, and what to recompute, from the model: >
      *-modules tp-colwise tp-rowwise ep-fsdp-size ep-dispatcher fsdp-implementation reshard-after-forward
      *shard-placement-fn num-to-*-prefetch enable-chunk-batch chunk-mbs* *fsdp-low-precision-all-gather*
      quant-converters
    gradients are summed in fp32: reduce-dtype
    Skylift picks its own fused kernels: use-ascend-mhc use-flash-gdn gdn-chunk-size chunk-loss-size infer-backend
  refused:
    give --mtp.layers and --mtp.weight: mtp-loss-scaling-factor

llama-factory:
  options:
    pipeline-model-parallel-size: parallel.pp
    ddp-timeout: parallel.timeout
    video-fps: media.video_fps
    video-maxlen: media.video_frames
    neftune-noise-alpha: neftune
    overwrite-output-dir: overwrite
  derived:
    model: adapter-name-or-path
    precision: bf16 fp16 pure-bf16 fp8
    lora: finetuning-type lora-rank lora-alpha lora-dropout lora-target additional-target use-rslora use-dora
    quant.base: quantization-bit quantization-method quantization-type
    dpo: pref-loss pref-beta simpo-gamma dpo-label-smoothing kto-chosen-weight kto-rejected-weight pref-ftx
    eval_every: eval-steps eval-strategy
    checkpoint.best: load-best-model-at-end metric-for-best-model greater-is-better
    early_stop: early-stopping-steps
    media.freeze: freeze-vision-tower freeze-multi-modal-projector freeze-language-model
    the size of images: image-max-pixels image-min-pixels video-max-pixels video-min-pixels
    nproc: ray-num-workers
  unneeded:
    Skylift shards the model and the optimizer itself: deepspeed fsdp fsdp-* ray-* resources-per-worker
    Skylift picks its own kernels, and what to recompute: >
      flash-attn enable-liger-kernel use-unsloth* use-v1-kernels use-reentrant-gc gradient-checkpointing-kwargs
      disable-gradient-checkpointing recompute-granularity fp8-* double-quantization upcast-*
    validation follows from the data that is given for it: do-eval
    a validation always reports the accuracy of the tokens: compute-accuracy
  refused:
    only training configs are translated. See skylift eval and skylift generate: do-train=true do-predict predict-*
    Skylift has no such method: >
      use-galore galore-* use-apollo apollo-* use-badam badam-* use-adam-mini pissa-* loraplus-*
      use-llama-pro mixture-of-depths freeze-trainable-* oft-* use-*-loss asft-alpha
      shift-attn use-kt kt-* ld-alpha label-smoothing-factor=0
    set rope_scaling with --model-config: rope-scaling
    the reference is the model that the run starts from: ref-model*

rl:
  options:
    n-samples-per-prompt: rl.group_size
    epochs: rl.updates
    entropy-coeff: rl.entropy
    verifier-timeout: rl.timeout
    sampling-config.max-tokens: rl.max_new_tokens
    sampling-config.temperature: rl.temperature
    sampling-config.top-p: rl.top_p
  derived:
    the model's flags: defaults.model model config-name
    method: adv-estimator token-level-loss
    nproc: actor-resource.num-npus
    max_length: max-prompt-length
    rl.top_k: sampling-config.top-k
    rl.mini_batches: mini-batch-size
    rl.clip: clip-ratio clip-higher-enable clip-ratio-low clip-ratio-high
    rl.kl: init-kl-coef kl-penalty use-kl-in-reward
    rl.reward: verifier-function verifier-weight
    rl.overlong: overlong-buffer-enable overlong-buffer overlong-buffer-penalty-factor rollout-max-tokens
    rl.max_rounds: filter-groups-enable filter-groups-max-batches
    the critic: gamma lam cliprange-value critic.lr critic.load critic.*
  unneeded:
    Skylift generates with its own engine, on the training ranks. See --rl.engine: >
      enforce-eager trust-remote-code offload-train-* infer-*-parallel-size max-num-* max-model-len dtype
      gpu-memory-utilization torchair-graph enable-expert-parallel enable-prefix-caching num-scheduler-steps
      expert-map-path eplb-* ascend-scheduler-config-enabled async-engine sampling-config.logprobs
      sampling-config.detokenize sampling-config.seed
    one set of ranks plays every role, and cuts its own micro-batches: >
      *-resource.* *-dispatch-size *-micro-batch-size *max-packing-token-size *dynamic-max-batch-size use-dynamic-bsz
      use-remove-padding use-dp-batch-balance use-integrated-worker blocking guarantee-order zmq-communication
      hccl-buffersize num-cpus-* verifier-parallel share-backbone data-strategy transfer-queue-* runtime-env-path
      filter-groups-train-batch-size tp-split-expert
    prompts are filtered by their reward: filter-groups-metric
    the run folder has the metrics of every step: use-tensorboard use-swanlab swanlab-* profiler-config.* msprobe-config.*
  refused:
    Skylift's RL has no benchmark mode: fix-router fix-sub-seq-length=-1
    give --precision fp8: fp8-format fp8-recipe no-use-gmm-fp8
    Skylift cannot do this: >
      kl-ctrl-type=fixed shuffle-mini-batch sampling-config.min-p=0 partial-rollout-max-split=1 advantage-whiten=true
    only the model's file is read with this one. Copy the others' settings into it: defaults=_self_
    give the reward model as --rl.reward model:FOLDER: rule-reward=true reward-config.*
    rewrite the tools as functions for --rl.tools: >
      multi-turn-enable tool-* max-tool-* max-parallel-calls max-total-response-length

verl: # without the prefix actor_rollout_ref
  options:
    model.path: model
    data.train-batch-size: batch_size
    data.max-response-length: rl.max_new_tokens
    data.shuffle: shuffle
    data.seed: seed
    data.apply-chat-template-kwargs.enable-thinking: data.thinking
    actor.optim.lr: lr
    actor.optim.weight-decay: optim.weight_decay
    actor.optim.clip-grad: optim.clip
    actor.ppo-epochs: rl.updates
    actor.entropy-coeff: rl.entropy
    actor.clip-ratio-high: rl.clip_high
    actor.ulysses-sequence-parallel-size: parallel.cp
    actor.megatron.tensor-model-parallel-size: parallel.tp
    actor.megatron.pipeline-model-parallel-size: parallel.pp
    actor.megatron.context-parallel-size: parallel.cp
    actor.megatron.expert-model-parallel-size: parallel.ep
    rollout.n: rl.group_size
    rollout.temperature: rl.temperature
    rollout.top-p: rl.top_p
    trainer.default-local-dir: output
    trainer.n-gpus-per-node: nproc
  derived:
    method: algorithm.adv-estimator algorithm.norm-adv-by-std-in-grpo actor.policy-loss.loss-mode actor.loss-agg-mode
    data: data.train-files data.val-files
    data.columns: data.prompt-key data.image-key
    max_length: data.max-prompt-length
    output: trainer.project-name trainer.experiment-name
    steps: trainer.total-epochs trainer.total-training-steps
    eval_every: trainer.test-freq
    checkpoint.every: trainer.save-freq
    the number of processes: trainer.nnodes
    optim.warmup: actor.optim.lr-warmup-steps actor.optim.lr-warmup-steps-ratio
    optim.schedule: actor.optim.lr-scheduler-type
    memory.recompute: model.enable-gradient-checkpointing
    lora: model.lora-rank model.lora-alpha model.target-modules model.lora.type
    rl.top_k: rollout.top-k
    rl.mini_batches: actor.ppo-mini-batch-size
    rl.clip: actor.clip-ratio actor.clip-ratio-low actor.clip-ratio-c
    rl.kl: actor.use-kl-loss actor.kl-loss-coef actor.kl-loss-type algorithm.use-kl-in-reward algorithm.kl-ctrl.kl-coef
    rl.reward: >
      reward-model.enable reward-model.model.path reward-model.reward-manager custom-reward-function.path
      custom-reward-function.name
    data.max_rows: data.train-max-samples
    model: model.lora-adapter-path
    media.freeze: actor.freeze-vision-tower
    overwrite: trainer.resume-mode
    rl.overlong: reward-model.*overlong-buffer*
    rl.max_rounds: algorithm.filter-groups.enable algorithm.filter-groups.max-num-gen-batches
    the critic: algorithm.gamma algorithm.lam critic.model.path critic.optim.lr critic.cliprange-value
  unneeded:
    it tells Hydra where veRL's defaults are: config-path hydra.*
    Skylift generates with its own engine, on the training ranks. See --rl.engine: >
      rollout.name rollout.mode rollout.dtype rollout.*parallel-size rollout.gpu-memory-utilization rollout.enforce-eager
      rollout.enable-* rollout.engine-kwargs.* rollout.free-cache-engine rollout.max-num-* rollout.max-model-len
      rollout.load-format rollout.layered-summon rollout.checkpoint-engine.* rollout.calculate-log-probs
      rollout.multi-stage-wake-up rollout.disable-log-stats rollout.trace.* reward-model.rollout.* hybrid-engine
      reward-model.use-reward-loop reward-model.num-workers reward-model.reward-kwargs.max-resp-len
    Skylift shards the models, picks its kernels and cuts its micro-batches itself: >
      *fsdp-config.* *.strategy *micro-batch-size* *max-token-len-per-gpu *use-dynamic-bsz *use-remove-padding
      *use-torch-compile *use-fused-kernels *use-liger *use-shm *entropy-checkpointing *entropy-from-logits-with-chunking
      *-offload *offload-* *.megatron.*-fusion *.megatron.*recompute-* *.megatron.*pipeline* *.megatron.*mbridge
      *.megatron.*dist-checkpointing* *.megatron.expert-tensor-parallel-size *.megatron.*moe-grouped-gemm
      *.megatron.*moe-token-dispatcher-type *.megatron.*moe-enable-deepep *.megatron.*moe-router-dtype
      *.megatron.*attention-backend *.megatron.*-overlap
      *.megatron.*persist-layer-norm *.megatron.*use-flash-attn *.override-optimizer-config.* ref.* critic.megatron.*
      critic.ulysses-* critic.model.enable-gradient-checkpointing trainer.balance-batch trainer.device nccl-timeout
      trainer.use-legacy-worker-impl ray-kwargs.* ray-init.* data.dataloader-num-workers data.gen-batch-size
    the model's code comes from transformers, and never from its folder: "*trust-remote-code"
    rows are read as chats, and a prompt that is too long is left out: >
      data.filter-overlong-prompts* data.truncation data.return-raw-chat data.padding-mode
    validation answers each prompt once, greedily: >
      rollout.val-kwargs.* data.val-batch-size trainer.val-before-train trainer.log-val-generations
    prompts are filtered by their reward: algorithm.filter-groups.metric
    a run resumes from its own folder, which has the metrics of every step: >
      trainer.logger trainer.max-*-ckpt-to-keep *.checkpoint.* *profiler*
  refused:
    Skylift cannot do this: >
      trainer.critic-warmup=0 trainer.val-only critic.optim.* algorithm.rollout-correction.* algorithm.kl-ctrl.type=fixed
      algorithm.kl-penalty=kl data.custom-cls.* data.sampler.* rollout.over-sample-rate=0 actor.shuffle
      rollout.ignore-eos
    only veRL's own defaults are known. Copy the other file's settings into this one: >
      defaults=_self_|ppo_trainer|ppo_megatron_trainer
      config-name=ppo_trainer|ppo_trainer.yaml|ppo_megatron_trainer|ppo_megatron_trainer.yaml
    the reference is the model that the run starts from: ref.model.path
    make it a default value of the function's argument: custom-reward-function.reward-kwargs.*
    all of the validation data is used: data.val-max-samples=-1
    rewrite the tools as functions for --rl.tools: rollout.multi-turn.*
  aliases:
    actor.grad-clip: actor.optim.clip-grad
    actor.optim.warmup-style: actor.optim.lr-scheduler-type
    model.lora.rank: model.lora-rank
    model.lora.alpha: model.lora-alpha
