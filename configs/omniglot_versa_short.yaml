# VERSA with MetaNorm on Omniglot, short enough for a CPU. docs/results.md measures it.
extends: omniglot_versa.yaml
model:
  lr: 3.0e-3
  schedule: one_cycle
by_norm:
  metanorm: {hypernet_lr: 1.0e-3}
  metanorm_direct: {hypernet_lr: 1.0e-3}
  metanorm_gated: {hypernet_lr: 1.0e-3}
data:
  train_queries: 5
  batch_size: 4
trainer:
  max_steps: 1000
  val_check_interval: 500
