# Gated MetaNorm on PACS, short enough for a CPU. docs/results.md measures it.
extends: pacs_metanorm.yaml
model:  # at this size and length, no other recipe did better on held-out source domains
  lr: 1.0e-3
  schedule: one_cycle
  average_decay: null
by_norm:
  native: {lr: null}  # a rate that suits the network, which may be a ViT
data:
  image_size: 112
  augment: true
trainer:
  max_steps: 200
