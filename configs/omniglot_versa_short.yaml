# VERSA with MetaNorm on Omniglot as docs/results.md measured it: omniglot_versa.yaml in one short cycle.
algorithm: versa
dataset: omniglot
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-3
  backbone: conv4_versa
  filters: 64
  lr: 3.0e-3
  hypernet_lr: 1.0e-3
  schedule: one_cycle
  samples: 10
data:
  root: data
  ways: 5
  shots: 1
  queries: null  # as many as shots
  train_queries: 5
  batch_size: 4
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 1000
  val_check_interval: 500
