# gpt-oss-20B's shape on 1T tokens: 20.9B parameters, 4.2B for a token. For 16 80 GB GPUs or more.
# The published model was extended from 4,096 tokens with YaRN: see docs/reference/attention.md.
num_layers: 24
hidden_size: 2880
num_attention_heads: 64
num_kv_heads: 8
head_dim: 64
mixer: [{type: attention, window: 127}, {type: attention, window: full}]
use_attention_sinks: true
max_position_embeddings: 4096
pos_emb: rotary
rotary_emb_base: 150000
norm: rmsnorm
rms_norm_epsilon: 1.0e-5
activation: clamped_swiglu
no_weight_tying: true

moe_num_experts: 32
moe_top_k: 4
moe_expert_width: 2880
moe_gated_experts: true
use_bias_in_experts: true
moe_router_type: topk
use_bias_in_router: true
moe_normalize_top_k: true
moe_aux_loss_coeff: 0.01
moe_z_loss_coeff: 0.001

optimizer:
  type: AdamW
  params: {lr: 3.0e-4, betas: [0.9, 0.95], eps: 1.0e-8}
min_lr: 3.0e-5
lr_decay_style: cosine
warmup_steps: 2000
weight_decay: 0.1
gradient_clipping: 1.0

train_iters: 250000
train_batch_size: 1024
train_micro_batch_size_per_gpu: 2

precision: bf16
zero_optimization: {stage: 1}
expert_parallel_size: 8

checkpoint_factor: 500
keep_last_n_checkpoints: 3
eval_interval: 500
eval_iters: 10
log_interval: 10
