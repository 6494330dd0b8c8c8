# DAPO of Qwen2.5-VL 72B with LoRA, on problems with pictures and answers. For 16 devices of 64 GB.
# Each machine's eight devices hold one generator beside the trainer's shards, and it samples a step ahead.
model: Qwen/Qwen2.5-VL-72B-Instruct
method: dapo
batch_size: 32
max_length: 4096
lora: {rank: 32}
optim: {schedule: constant}
rl: {reward: [math], max_new_tokens: 2048, overlong: 512, staleness: 1, tp: 8}
