# Add to llama-8B.yml or llama-7B.yml to train on trn1.32xlarge hosts, through XLA.
# This is the layout of AWS's own Llama 8B run. See docs/reference/trainium.md.
overrides:
  device: xla
  precision: bf16
  model_parallel_size: 32
  sequence_parallel: true
  zero_optimization.stage: 1
  train_micro_batch_size_per_gpu: 1
  compile_cache: compile_cache
