# Qwen2.5-1.5B's shape, at 1,024 tokens, on 50B tokens. For one 80 GB GPU or more.
num_layers: 28
hidden_size: 1536
num_attention_heads: 12
num_kv_heads: 2
mlp_width: 8960
max_position_embeddings: 1024
pos_emb: rotary
rotary_emb_base: 1000000
norm: rmsnorm
rms_norm_epsilon: 1.0e-6
activation: swiglu
use_bias_in_attn_linear: false
use_bias_in_qkv: true
use_bias_in_mlp: false

optimizer:
  type: AdamW
  params: {lr: 3.0e-4, betas: [0.9, 0.95], eps: 1.0e-8}
min_lr: 3.0e-5
lr_decay_style: cosine
warmup: 0.01
weight_decay: 0.1
gradient_clipping: 1.0

train_iters: 100000
train_batch_size: 512
train_micro_batch_size_per_gpu: 8

precision: bf16
zero_optimization: {stage: 1}

checkpoint_factor: 1000
keep_last_n_checkpoints: 3
eval_interval: 1000
eval_iters: 10
log_interval: 10
