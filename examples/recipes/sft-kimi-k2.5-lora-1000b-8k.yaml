# LoRA on the published INT4 weights of Kimi-K2.5, whose experts stay packed. For 32 devices of 64 GB.
model: moonshotai/Kimi-K2.5
batch_size: 64
max_length: 8192
lr: 1.0e-4
optim: {warmup: 20}
lora: {rank: 16}
quant: {base: packed}
parallel: {ep: 32}
