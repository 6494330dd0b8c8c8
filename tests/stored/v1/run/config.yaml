model: model
data:
  files:
  - pairs.jsonl
  weights: []
  validation: 0.0
  columns: {}
  chat_template: null
  documents: file
  cross_document_attention: false
  encoding: null
  on_error: stop
  cache: null
  workers: null
output: run
method: dpo
steps: 2
epochs: null
batch_size: 5
max_length: 2048
lr: 0.01
seed: 0
shuffle: true
precision: fp32
dropout: false
model_config: {}
allow_pickle: false
export_dtype: auto
eval_data: []
eval_every: null
micro_tokens: 65536
share_prefixes: true
device: auto
compile: false
optim:
  name: adamw
  schedule: constant
  warmup: 0
  min_lr: 0.0
  decay_share: 0.1
  weight_decay: 0.0
  clip: 1.0
  beta1: 0.9
  beta2: 0.999
  eps: 0.0001
  max_bad_steps: 5
lora:
  rank: 0
  alpha: null
  dropout: 0.0
  targets: []
  full: []
moe:
  aux_weight: null
  bias_rate: null
dpo:
  loss: sigmoid
  beta: 0.1
  label_smoothing: 0.0
  margin: 0.5
  desirable_weight: 1.0
  undesirable_weight: 1.0
checkpoint:
  every: 500
  keep: 2
