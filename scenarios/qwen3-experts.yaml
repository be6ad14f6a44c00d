# Qwen3-235B on 256 H100s: what do chunks and a balanced split gain for a mixture of experts?
# To hide the expert traffic, add --set parallel.ep_overlap=true and drop 1f1b.
model: qwen3-235b-a22b
cluster: {accelerator: h100, devices: 256}
parallel: {pp: 8, tp: 2, ep: 32, etp: 1, sequence_parallel: true, dispatcher: deepep}
training: {seq_len: 4096, global_batch: 1024, recompute_modules: [moe_act, layernorm]}
schedules:
  - 1f1b
  - {name: interleaved, chunks: 2}
  - {name: interleaved, label: balanced, chunks: 4, layers_per_stage: balanced}
