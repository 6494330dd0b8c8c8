# Fine-tuning Qwen3.5 35B-A3B on long chats, with its multi-token-prediction layer. For 32 devices of 64 GB.
model: Qwen/Qwen3.5-35B-A3B
batch_size: 64
max_length: 16384
lr: 1.0e-5
optim: {warmup: 20}
mtp: {layers: 1}
parallel: {cp: 2, ep: 16}
