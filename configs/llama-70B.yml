# Llama 3 70B's shape on 2T tokens. For sixty-four 80 GB GPUs or more, eight to a host.
num_layers: 80
hidden_size: 8192
num_attention_heads: 64
num_kv_heads: 8
mlp_width: 28672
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
  params: {lr: 1.5e-4, betas: [0.9, 0.95], eps: 1.0e-8}
min_lr: 1.5e-5
lr_decay_style: cosine
warmup: 0.008
weight_decay: 0.1
gradient_clipping: 1.0

train_iters: 250000
train_batch_size: 1024
train_micro_batch_size_per_gpu: auto

precision: bf16
zero_optimization: {stage: 3}
model_parallel_size: 4
sequence_parallel: true
selective_recompute: true

checkpoint_factor: 250
keep_last_n_checkpoints: 3
eval_interval: 250
eval_iters: 10
log_interval: 10
