# Every schedule on one model: what does a smaller bubble cost in memory?
model: llama3-70b
cluster:
  accelerator: h100
  devices: 64            # 8 ranks × 8 tensor-parallel devices
parallel:
  pp: 8
  tp: 8
training:
  framework: torch       # which runs each of these, built in or from an exported CSV
  seq_len: 4096
  global_batch: 24       # few micro-batches, so that the bubble matters
schedules:
  - gpipe
  - 1f1b
  - interleaved
  - interleaved-low-memory
  - looped-bfs
  - zb-h1
  - zb-h2
  - interleaved-zb
  - zb-v
  - dualpipe-v
  - {name: auto, label: auto}                                   # within the device's memory
  - {name: auto, label: auto-v, chunks: 2, max_in_flight: 8}    # the activations of 1F1B
  - {name: auto, label: auto-v-half, chunks: 2, max_in_flight: 4.5}
