# Mixtral 8x7B's shape on 1T tokens: 46.7B parameters, 12.9B for a token. For 32 80 GB GPUs or more.
num_layers: 32
hidden_size: 4096
num_attention_heads: 32
num_kv_heads: 8
max_position_embeddings: 4096
pos_emb: rotary
rotary_emb_base: 1000000
norm: rmsnorm
rms_norm_epsilon: 1.0e-5
activation: swiglu
use_bias_in_attn_linear: false
no_weight_tying: true

moe_num_experts: 8
moe_top_k: 2
moe_expert_width: 14336
moe_gated_experts: true
moe_router_type: topk
moe_normalize_top_k: true
moe_aux_loss_coeff: 0.01
moe_z_loss_coeff: 0.001

optimizer:
  type: AdamW
  params: {lr: 3.0e-4, betas: [0.9, 0.95], eps: 1.0e-8}
min_lr: 3.0e-5
lr_decay_style: cosine
warmup: 0.008
weight_decay: 0.1
gradient_clipping: 1.0

train_iters: 250000
train_batch_size: 1024
train_micro_batch_size_per_gpu: 1

precision: bf16
expert_parallel_size: 8
zero_optimization: {stage: 1}
pipe_parallel_size: 4

checkpoint_factor: 500
keep_last_n_checkpoints: 3
eval_interval: 500
eval_iters: 10
log_interval: 10
