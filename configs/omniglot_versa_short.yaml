# VERSA with MetaNorm on Omniglot, short enough for a CPU. docs/results.md measures it.
extends: omniglot_versa.yaml
model:
  lr: 3.0e-3
  hypernet_lr: 1.0e-3
  schedule: one_cycle
data:
  train_queries: 5
  batch_size: 4
trainer:
  max_steps: 1000
  val_check_interval: 500
