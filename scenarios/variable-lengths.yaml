# Micro-batches of different lengths in place of padding all of them to 8,192 tokens.
model: llama3-8b
cluster: {accelerator: h100, devices: 32}
parallel: {pp: 4, layers_per_stage: balanced}
training: {framework: torch, seq_len: 8192, global_batch: 128}
what_if:
  seq_lens: [8192, 2048, 4096, 1024, 6144, 2048, 3072, 1024]   # repeats over 16 micro-batches
schedules: [1f1b, zb-h1, auto]
