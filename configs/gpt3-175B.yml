# GPT-3 175B's shape, with dense attention in every layer, on 300B tokens. For 1,024 GPUs of 80 GB.
num_layers: 96
hidden_size: 12288
num_attention_heads: 96
max_position_embeddings: 2048
pos_emb: learned
activation: gelu
bias_gelu_fusion: true

optimizer:
  type: AdamW
  params: {lr: 6.0e-5, betas: [0.9, 0.95], eps: 1.0e-8}
min_lr: 6.0e-6
lr_decay_style: cosine
warmup: 0.002
weight_decay: 0.1
gradient_clipping: 1.0

train_iters: 95000
train_batch_size: 1536
train_micro_batch_size_per_gpu: 2

precision: bf16
zero_optimization: {stage: 1}
model_parallel_size: 8
sequence_parallel: true
pipe_parallel_size: 8
pipeline_schedule: interleaved
pipeline_chunks: 4

checkpoint_factor: 250
keep_last_n_checkpoints: 3
eval_interval: 250
eval_iters: 10
log_interval: 10
