# Llama-3-8B on 8 pipeline ranks of 64 H100s: which schedule is fastest, and does it fit?
model: llama3-8b
cluster:
  accelerator: h100
  devices: 64            # 8 ranks × 8 data-parallel replicas
  devices_per_node: 8
  network_gbit: 400
parallel:
  pp: 8
  zero: 1
training:
  framework: megatron
  seq_len: 8192
  global_batch: 256      # 32 micro-batches for each replica
  micro_batch: 1
  dtype: bf16
schedules:
  - gpipe
  - 1f1b
  - {name: interleaved, chunks: 2}
