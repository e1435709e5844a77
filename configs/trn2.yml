# Add to llama-8B.yml or llama-7B.yml to train on trn2.48xlarge hosts, on AWS's native device.
# This is the layout of AWS's own Llama 8B run: a tensor group on each chip. See docs/reference/trainium.md.
overrides:
  device: neuron
  precision: bf16
  model_parallel_size: 4
  sequence_parallel: true
  zero_optimization.stage: 3
  train_micro_batch_size_per_gpu: 1
  compile_cache: compile_cache
