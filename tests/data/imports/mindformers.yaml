context:
  device_target: "Ascend"
  max_device_memory: "57.5GB"
runner_config:
  batch_size: 2
optimizer:
  type: AdamW
  swap: True
parallel_config:
  data_parallel: &dp 4
  model_parallel: 2
  pipeline_stage: 2
  micro_batch_num: 8
  use_seq_parallel: True
micro_batch_interleave_num: 2
parallel:
  dataset_strategy: [[*dp, 1]]
  enable_parallel_optimizer: True
  pipeline_config:
    pipeline_interleave: True
    pipeline_scheduler: "1f1b"
recompute_config:
  recompute: [3, 1]   # dealt over the two chunks
model:
  model_config:
    type: LlamaConfig
    num_layers: 10
    hidden_size: 8192
    num_heads: 64
    n_kv_heads: 8
    ffn_dim_multiplier: 1.3
    multiple_of: 256
    vocab_size: 128256
    seq_length: 4096
    compute_dtype: "bfloat16"
    use_flash_attention: True
    pp_interleave_num: 2
    offset: [[1, 1], [1, -1]]
