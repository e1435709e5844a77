# Llama 3.1 405B's shape on 15T tokens. For 1,024 to 4,096 GPUs of 80 GB; `deepy plan` for others.
num_layers: 126
hidden_size: 16384
num_attention_heads: 128
num_kv_heads: 8
mlp_width: 53248
max_position_embeddings: 8192
pos_emb: rotary
rotary_emb_base: 500000
norm: rmsnorm
rms_norm_epsilon: 1.0e-5
activation: swiglu
use_bias_in_attn_linear: false
use_bias_in_mlp: false
no_weight_tying: true

optimizer:
  type: AdamW
  params: {lr: 8.0e-5, betas: [0.9, 0.95], eps: 1.0e-8}
min_lr: 8.0e-7
lr_decay_style: cosine
warmup: 0.008
weight_decay: 0.1
gradient_clipping: 1.0

train_iters: 900000
train_batch_size: 2048
train_micro_batch_size_per_gpu: 1

precision: bf16
zero_optimization: {stage: 1}
model_parallel_size: 8
sequence_parallel: true
pipe_parallel_size: 32
pipeline_schedule: interleaved
pipeline_chunks: 4
selective_recompute: true

checkpoint_factor: 250
keep_last_n_checkpoints: 3
eval_interval: 250
eval_iters: 10
log_interval: 10
