# How each setting of MindSpeed-MM is translated. ../flag_table.yaml explains the headings, and has Megatron's flags.
# settings.py gives the names: model.* is model.json, and dataset.*, preprocess.*, attr.* and loader.* are data.json.

mm:
  options:
    loader.shuffle: shuffle
    dataset.max-samples: data.max_rows
  derived:
    model: load
    the settings of the files: mm-model mm-data fsdp2-config-path
  unneeded:
    it names a value that the file uses elsewhere: anchor.* ltx2-dataset-custom.*
    these are MindSpeed-MM's profilers. See --profile: mm-tool tools.* training.profile.*
    the same model is trained in PyTorch: ai-framework
    the model's code comes from transformers or diffusers: >
      *trust-remote-code training.plugin model.patch.* use-mcore-models no-initialization use-cpu-initialization
      *init-model-with-meta-device
    Skylift has its own loader and cache, and its epochs run into each other: >
      loader.dataloader-mode loader.sampler-type loader.drop-last loader.pin-memory loader.num-workers
      loader.enable-preload loader.collate-param.* loader.group-* loader.initial-global-step-for-sampler
      dataset.cache-dir dataset.overwrite-cache dataset.preprocessing-* dataset.preprocess-on-fly dataset.streaming
      dataset.async-preprocess* dataset.group-by-length dataset.use-multiprocess preprocess.*-reader-type
    the tokenizer is the one in the model's folder: >
      preprocess.use-fast-tokenizer preprocess.fix-mistral-regex dataset.use-text-processer
      dataset.tokenizer-config.autotokenizer-name dataset.tokenizer-config.hub-backend dataset.tokenizer-config.use-fast
  refused:
    Skylift cannot do this: dataset.use-pmcc-data dataset.tokenizer-config.add-eos-token dataset.repeat-time=1

mm megatron:
  options:
    sharding.offload-to-cpu: memory.offload_optimizer
  derived:
    precision: downcast-to-bf16 sharding.param-dtype
    memory.recompute: sharding.recompute-modules
    lora: lora-dropout
  unneeded:
    Skylift plans the sharding from the model: >
      sharding.sharding-size sharding.sub-modules-to-wrap sharding.ignored-modules sharding.moe-modules
      sharding.reshard-* sharding.num-to-*-prefetch sharding.align-fsdp-param-groups sharding.cast-forward-inputs
      sharding.use-reentrant sharding.expert-parallel-size layerzero layerzero-config
      virtual-pipeline-model-parallel-size use-multiparameter-pipeline-model-parallel optimization-level
    gradients are summed in fp32: sharding.reduce-dtype sharding.output-dtype
    Skylift balances the ranks' work itself: >
      encoder-dp-balance hetero-* use-data-balance use-image-mbs-data-balance *data-balance-sorting-algo
    Skylift chooses what to recompute within a layer: recompute-skip-core-attention recompute-num-layers-skip-core-attention
    the model's config.json describes it: >
      vocab-size padded-vocab-size make-vocab-size-divisible-by normalization swiglu position-embedding-type rotary-base
      untie-embeddings-and-output-weights
  refused:
    Skylift's AdamW is plain: optimizer-selection=fused_adamw|fused_torch_adamw
    the loss is the mean over the step's tokens: calculate-per-sample-loss calculate-square-loss calculate-token-loss
    name the layers with --lora.targets and --lora.full: lora-apply-modules=all lora-mixed-training lora-target-parameters

mm fsdp2:
  options:
    training.save: output
    training.train-iters: steps
    training.lr: lr
    training.seed: seed
    training.weight-decay: optim.weight_decay
    training.clip-grad: optim.clip
    training.adam-beta1: optim.beta1
    training.adam-beta2: optim.beta2
    training.adam-eps: optim.eps
    training.save-interval: checkpoint.every
    training.save-ckpt-dtype: export_dtype
    parallel.tensor-parallel-size: parallel.tp
    parallel.expert-parallel-size: parallel.ep
    parallel.fsdp-plan.cpu-offload: memory.offload_optimizer
    features.enable-activation-offload: memory.offload_activations
    dataset.cutoff-len: max_length
    model.mtp-num-layers: mtp.layers
  derived:
    the model's family: model.model-id
    model: model.model-name-or-path
    batch_size: training.micro-batch-size training.gradient-accumulation-steps
    epochs: training.train-epochs
    parallel.cp: parallel.ulysses-parallel-size parallel.ring-attention-size
    precision: parallel.fsdp-plan.param-dtype training.quantization-plan.recipe-name
    memory.recompute: features.recompute parallel.recompute model.enable-gradient-checkpointing
    deterministic: training.use-deter-comp training.enable-full-determinism
    optim.name: training.optimizer
    optim.schedule: training.lr-decay-style training.lr-min
    optim.warmup_share: training.lr-warmup-ratio training.lr-start
    lora: >
      training.lora.enable training.lora.rank training.lora.alpha training.lora.dropout training.lora.target-modules
      training.lora.*
    the mean of the loss: features.loss-cfg.loss-type
  unneeded:
    Skylift plans the sharding, and what to recompute or offload, from the model: >
      parallel.fsdp-plan.* parallel.tp-plan.* parallel.ep-plan.* parallel.*fully-shard-parallel-size
      parallel.data-parallel-size *recompute-plan.* features.activation-offload-plan.* features.enable-chunk-mbs
      features.chunkmbs-plan.* features.enable-ep-balance features.ep-balance-plan.* features.skip-moe-pad-tokens
      features.loss-cfg.router-aux-loss-offload training.quantization-plan.* training.manual-gc-interval
      training.mem-fraction-static training.val-micro-batch-size
    logits are always computed in chunks: features.enable-*chunk-loss features.chunkloss-plan.*
    Skylift picks its own fused kernels: >
      model.*-implementation model.use-grouped-expert-matmul model.skip-*-recompute training.adam-fused
      training.clip-grad-foreach training.allow-hf32
    a run resumes from its own folder, and always exports a Hugging Face model: >
      training.no-load-* training.no-save-* training.load-format training.save-format training.load-strict
      training.load-rank0-and-broadcast training.ckpt-manager training.save-async training.resume
    the run folder has the metrics of every step: training.log-interval
    an adapter is added to the model's own layers: training.lora.disable-peft-moe-conversion
  refused:
    give ulysses_parallel_size or ring_attention_size: parallel.context-parallel-size=1
    Skylift has no such schedule: training.lr-decay-ratio=1 training.clip-norm-type=2
    give --media.encoder-lr and --media.projector-lr: training.lr-scaling-plan
    weight decay is on all matrices, and on nothing else: training.no-decay-modules training.no-decay-params
    Skylift's Muon has fixed settings: training.matched-adamw-rms=0.2 training.muon-momentum=0.95 training.ns-steps=5
    an adapter starts as peft's default does. To go on from one, give it as --model: >
      training.lora.init-lora-weights=true training.lora.pretrained-lora-path
  aliases:
    training.load: load

mm understanding:
  options:
    preprocess.video-fps: media.video_fps
    preprocess.video-maxlen: media.video_frames
    dataset.mask-history: data.last_turn_only
    model.text-decoder.activation-offload: memory.offload_activations
  derived:
    the model's family: model.model-id model.text-decoder.model-id
    model: model.init-from-hf-path preprocess.model-name-or-path dataset.tokenizer-config.from-pretrained
    a check of the model's sizes: >
      model.text-decoder.num-layers model.text-decoder.hidden-size model.text-decoder.num-attention-heads
    parallel.pp_layers: model.text-decoder.pipeline-num-layers
    media.freeze: >
      model.freeze model.image-encoder.vision-encoder.freeze model.image-encoder.vision-projector.freeze
      model.audio-encoder.audio-encoder.freeze model.text-decoder.freeze model.audio-encoder-conf.freeze
      model.audio-adaptor-conf.freeze model.llm-conf.freeze
    the mean of the loss: model.loss-cfg.loss-type
    the experts' balancing: >
      model.loss-cfg.router-aux-loss-coef features.loss-cfg.router-aux-loss-coef model.text-decoder.moe-aux-loss-coeff
      model.text-decoder.moe-router-load-balancing-type
    mtp.weight: model.mtp-loss-scaling-factor
    data: >
      dataset.dataset-type dataset.dataset dataset.dataset-dir dataset.data-path dataset.data-folder attr.*-tag
      attr.messages attr.system attr.tools attr.history attr.prompt attr.query attr.response attr.images attr.videos
      attr.audios data.train-data-set-list
    validation: >
      val.* dataset.val-dataset dataset.val-rate training.val-interval data.valid-data-set-list
      training.validate-interval
    data.chat_template: dataset.template
    data.thinking: dataset.enable-thinking
    batch_size: dataset.packing dataset.neat-packing attr.packing dataset.dataset-conf.batch-size-sample-max
    max_length: dataset.dataset-conf.max-token-length
    optim.warmup: training.scheduler training.scheduler-conf.warmup-steps
    the size of images: >
      preprocess.*-max-pixels preprocess.*-min-pixels dataset.dynamic-image-size dataset.min-dynamic-patch
      dataset.max-dynamic-patch dataset.max-num-frame preprocess.train-pipeline.image
  unneeded:
    the model's config.json describes it: >
      model.*model-id model.*-token-id model.image-token-index model.*.num-layers model.*hidden-size
      model.*.num-attention-heads model.*.intermediate-size model.*-intermediate-size model.*.input-size
      model.*.output-dim model.*.d-model model.*.kv-channels model.*.num-query-groups model.*.group-query-attention
      model.*.vocab-size model.*.seq-length model.*-position-embeddings model.*.max-source-positions
      model.*.position-embedding-type model.*.rope-* model.*.mrope-section model.*.rotary-* model.*.activation-func
      model.*.gated-linear-unit model.*.normalization model.*.layernorm-epsilon model.*.qk-layernorm model.*.use-qk-norm
      model.*.post-layer-norm model.*.use-postshuffle-norm model.*.add-bias-* model.*.add-qkv-bias
      model.*.disable-bias-linear model.*embeddings-and-output-weights model.*.init-method-std model.*.in-channels
      model.*patch-size model.*.spatial-merge-size model.*.tokens-per-second model.*.window-attn-size
      model.*.fullatt-block-indexes model.*.deepstack-visual-indexes model.*.num-mel-bins model.*.n-window
      model.*.scale-embedding model.*.num-moe-experts model.*.moe-router-topk model.*.moe-router-pre-softmax
      model.*.moe-shared-expert-gate model.*.norm-topk-prob model.*.linear-* model.*.attention-mask-type
      model.*.is-causal
    the model's processor and template describe it: >
      dataset.image-size dataset.patch-size dataset.down-sample-ratio dataset.use-thumbnail dataset.template-name
      preprocess.audio-sampling-rate
    frames are taken evenly, at media.video_fps: dataset.min-num-frame dataset.sampling-method
    the rows' own columns say what they are: attr.formatting
    the run's precision holds for each part, and its family decides what is in fp32: >
      model.*.bf16 model.*.fp16 model.*.params-dtype model.*-in-fp32
    Skylift picks its own fused kernels: >
      model.*-fusion model.*.use-fused-* model.*-implementation model.*.attn-layout model.*.use-npu-fused-moe
      model.*.moe-grouped-gemm model.*.use-te model.*.use-remove-padding model.*.synchronize-per-layer
    logits are always computed in chunks: model.*.chunk-size model.loss-cfg.compute-mode model.*.use-chunk-loss
    the run has one layout, and Skylift places and recomputes the encoders itself: >
      model.*.pipeline-num-layers model.*-parallel-size model.*.tp model.*.pp model.*.cp model.*.sequence-parallel
      model.*.parallel-output model.*.use-vit-dp model.*.moe-token-dispatcher-type model.*-encoder.recompute-*
    MindSpeed-MM builds FunASR from the release's config, and does not read it either: >
      model.*-conf.* model.length-normalized-loss model.lsm-weight model.detach-ctc-decoder model.ctc-weight
    it is for FunASR's own loader, which adds hot words to the prompts. Skylift trains the rows as they are: >
      dataset.dataset-conf.* dataset.is-training training.global-batch-size training.max-epochs
  refused:
    Skylift supervises the assistant's turns, as the model's own template renders them: >
      dataset.train-on-prompt dataset.tool-format preprocess.split-special-tokens
    give the template's file as --data.chat-template: dataset.chat-template
    only chats are translated: attr.ranking attr.pretrain attr.chosen attr.rejected dataset.stage=sft
    a video's own sound is not used: preprocess.use-audio-in-video
    give it with --media.processor: preprocess.crop-to-patches preprocess.image-do-pan-and-scan
    all of the validation data is used: dataset.val-max-samples=0
    dropout is that of the model's config, with --dropout: model.*-dropout=0
    give --moe.fix-router: model.text-decoder.moe-router-force-load-balancing
  aliases:
    model.vision-encoder.freeze: model.image-encoder.vision-encoder.freeze
    model.vision-projector.freeze: model.image-encoder.vision-projector.freeze
    model.freeze-vision-model: model.image-encoder.vision-encoder.freeze
    model.freeze-vision-projection: model.image-encoder.vision-projector.freeze
    model.freeze-language-model: model.text-decoder.freeze
    model.text-decoder.recompute-granularity: recompute-granularity
    model.text-decoder.recompute-method: recompute-method
    model.text-decoder.recompute-num-layers: recompute-num-layers

mm ocr:
  options:
    save: output
    seq-length: max_length
    global-batch-size: batch_size
    train-iters: steps
    lr: lr
    seed: seed
    clip-grad: optim.clip
    weight-decay: optim.weight_decay
  derived:
    data: data-path data-dir
    shuffle: no-shuffle
    optim.warmup_share: warmup-ratio
    media.freeze: freeze-tokenizer freeze-vis-encoder freeze-decoder
  unneeded:
    Skylift has its own loader, cuts its own micro-batches, and logs every step: num-workers micro-batch-size log-tps

mm sora:
  derived:
    the pipeline's family: model.predictor.model-id model.diffusion.model-id
    model: >
      model.ae.from-pretrained model.predictor.from-pretrained dataset.tokenizer-config
      dataset.tokenizer-config.from-pretrained
    a check of the model's sizes: >
      model.predictor.num-layers model.predictor.mm-double-blocks-depth model.predictor.num-heads
      model.predictor.ffn-dim
    diffusion.image_to_video: model.task model.ae.i2v-processor.processor-id
    diffusion.shift: model.diffusion.shift model.diffusion.train-timestep-shift
    diffusion.timesteps: model.diffusion.snr
    diffusion.denoiser: model.diffusion.min-timestep-boundary model.diffusion.max-timestep-boundary
    diffusion.resolution: preprocess.max-height preprocess.max-width preprocess.max-hxw preprocess.train-pipeline.*
    diffusion.frames: preprocess.num-frames
    diffusion.frame_interval: preprocess.frame-interval preprocess.auto-interval preprocess.train-fps
    diffusion.prompt_dropout: preprocess.cfg
    diffusion.text_length: dataset.tokenizer-config.model-max-length
    dpo.beta: model.dpo.loss-beta
    data: dataset.dataset-type dataset.data-path dataset.data-folder dataset.data-storage-mode
  unneeded:
    a generator is divided by FSDP and context parallelism alone, to the same result: >
      tensor-model-parallel-size pipeline-model-parallel-size model.*pipeline-num-layers model.predictor.FPDT*
      model.*attention-async-offload model.diffusion.sp-size model.diffusion.dp-replicate preprocess.truncate-t-by-sp
    the pipeline's own configs describe its parts: >
      seq-length model.predictor.* model.ae.* model.text-encoder model.text-encoder.* preprocess.vae-*
      preprocess.hw-stride
    the VAE and the text encoders run once, before training: model.load-*-features model.encoder-offload-interval
    noise levels are drawn from a continuous range: >
      model.diffusion.num-train-timesteps model.diffusion.extra-one-step model.diffusion.sigma-min
    only sampling reads it: model.diffusion.solver
    the pipeline cleans a prompt as it does when it draws: dataset.enable-text-preprocessing dataset.text-preprocess-methods
    no video is left out for its length or its shape: >
      preprocess.min-num-frames preprocess.drop-short-ratio preprocess.hw-aspect-thr preprocess.min-hxw
      preprocess.force-resolution preprocess.*-processor-type preprocess.image-processer-type
    it weighs pairs only if weight_alpha is not 0: model.dpo.histogram-path model.dpo.weight-beta
  refused:
    every pair has the same weight: model.dpo.weight-alpha=0
    give --diffusion.frame-interval: preprocess.speed-factor=1
    Skylift cannot do this: >
      model.predictor.attn-mode=flash|flash2|torch model.predictor.use-meanflow model.diffusion.reverse=true
      model.predictor.vace-dit.vace-pretrained

mm ltx2:
  derived:
    model: model.checkpoint-path
    data: dataset.dataset-type dataset.dataset dataset.dataset-dir
    diffusion.audio: dataset.ltx2-dataset-custom.with-audio
    diffusion.image_to_video: dataset.ltx2-dataset-custom.first-frame-conditioning-p
    diffusion.timesteps: dataset.ltx2-dataset-custom.timestep-sampling-*
  unneeded:
    the pipeline's own configs describe its parts: model.transformer.* model.text-encoder-path
    Skylift encodes the videos itself, and draws their noise from its own seed: >
      dataset.ltx2-dataset-custom.*-dir dataset.ltx2-dataset-custom.audio-* dataset.ltx2-dataset-custom.fps
      dataset.ltx2-dataset-custom.seed

mm dance:
  options:
    save: output
    train-iters: steps
    lr: lr
    seed: seed
    weight-decay: optim.weight_decay
    max-grad-norm: optim.clip
    lr-warmup-steps: optim.warmup
    save-interval: checkpoint.every
    num-generations: rl.group_size
    sampling-steps: diffusion.denoising_steps
    eta: diffusion.eta
    shift: diffusion.shift
    timestep-fraction: diffusion.timestep_fraction
    clip-range: diffusion.clip
  derived:
    the pipeline's family: model.diffusion.model-id
    data: dataset.data-path
    precision: mixed-precision
    optim.schedule: lr-scheduler
    batch_size: train-batch-size
    rl.mini_batches: gradient-accumulation-steps
    diffusion.resolution: h w
    diffusion.same_noise: init-same-noise
    memory.recompute: gradient-checkpointing
    the advantages: use-group
    rl.reward: use-hpsv2 model.reward.ckpt-dir
  unneeded:
    the reward's own config describes it: model.reward.* model.task
    Skylift shards the model, and cuts its own micro-batches: >
      sample-batch-size dataloader-num-workers cache-dir distributed-backend fsdp-sharding-strategy load-rank
      selective-checkpointing ckpt-format master-weight-type
    the run's seed also orders the prompts: sampler-seed
    the last denoising step is never trained on: ignore-last
    nothing is validated: eval-interval eval-iters
    the run folder has the rewards of every step: log-interval hps-reward-save save-images no-save-images
  refused:
    advantages are clipped at 5: adv-clip-max=5
    only images are drawn, each on one rank: t=1 num-latent-t=1 sp-size=1 train-sp-batch-size=1
    no prompt is dropped: cfg=0

diffusers:
  options:
    pretrained-model-name-or-path: model
    output-dir: output
    max-train-steps: steps
    learning-rate: lr
    seed: seed
    adam-beta1: optim.beta1
    adam-beta2: optim.beta2
    adam-epsilon: optim.eps
    adam-weight-decay: optim.weight_decay
    max-grad-norm: optim.clip
    checkpointing-steps: checkpoint.every
    checkpoints-total-limit: checkpoint.keep
    max-train-samples: data.max_rows
    resolution: diffusion.resolution
    max-sequence-length: diffusion.text_length
    proportion-empty-prompts: diffusion.prompt_dropout
    caption-dropout: diffusion.prompt_dropout
  derived:
    batch_size: train-batch-size gradient-accumulation-steps
    epochs: num-train-epochs repeats
    optim.schedule: lr-scheduler lr-warmup-steps
    optim.states: use-8bit-adam
    precision: mixed-precision
    memory.recompute: gradient-checkpointing
    diffusion.buckets: enable-bucket use-aspect-ratio-buckets center-crop random-flip
    diffusion.timesteps: weighting-scheme precondition-outputs
    the model's inputs: guidance-scale pretrained-vae-model-name-or-path
    lora: rank lora-alpha lora-layers
    data: dataset-name instance-data-dir train-data-dir instance-prompt caption-column image-column cond-image-column
  unneeded:
    the VAE and the text encoders run once, before training: >
      cache-latents offload fsdp-text-encoder cache-dir dataloader-num-workers max-data-loader-n-workers
    Skylift picks its own kernels: enable-npu-flash-attention enable-xformers-memory-efficient-attention allow-tf32
    Skylift draws the prompts of --eval-data at each validation: >
      validation-* num-validation-images final-validation-prompt skip-final-inference
    the run folder has the metrics of every step: logging-dir report-to
  refused:
    only the denoiser is trained: train-text-encoder* text-encoder-lr
    Skylift has no such loss: >
      with-prior-preservation class-* prior-* snr-gamma noise-offset=0 timestep-bias-* logit-mean=0 logit-std=1
      prediction-type lora-dropout=0
    Skylift has no such optimizer: optimizer=adamw prodigy-* scale-lr
    give --diffusion.ema: use-ema
    a run resumes from its own folder: resume-from-checkpoint=latest
    download that revision, and give its folder: revision=main variant
    upload the run's model yourself: push-to-hub hub-*

diffsynth:
  options:
    output-path: output
    learning-rate: lr
    weight-decay: optim.weight_decay
    save-steps: checkpoint.every
  derived:
    model: model-paths trainable-models
    data: dataset-base-path dataset-metadata-path data-file-keys extra-inputs
    batch_size: gradient-accumulation-steps
    epochs: num-epochs dataset-repeat
    diffusion.resolution: max-pixels
    memory.recompute: use-gradient-checkpointing
    lora: lora-base-model lora-rank lora-target-modules
  unneeded:
    the pipeline has its own tokenizer and processor: tokenizer-path processor-path
    Skylift loads, shards and names the weights itself: dataset-num-workers find-unused-parameters remove-prefix-in-ckpt
  refused:
    to go on from an adapter, give it as --model: lora-checkpoint
