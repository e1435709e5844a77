# Llama 3 8B's shape on 1T tokens. For eight 80 GB GPUs or more.
num_layers: 32
hidden_size: 4096
num_attention_heads: 32
num_kv_heads: 8
mlp_width: 14336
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
  params: {lr: 3.0e-4, betas: [0.9, 0.95], eps: 1.0e-8}
min_lr: 3.0e-5
lr_decay_style: cosine
warmup: 0.008
weight_decay: 0.1
gradient_clipping: 1.0

train_iters: 250000
train_batch_size: 512
train_micro_batch_size_per_gpu: 1

precision: bf16
zero_optimization: {stage: 3}

checkpoint_factor: 500
keep_last_n_checkpoints: 3
eval_interval: 500
eval_iters: 10
log_interval: 10
