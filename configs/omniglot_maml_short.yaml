# First-order MAML with MetaNorm on Omniglot as docs/results.md measured it: omniglot_maml.yaml in one short cycle.
algorithm: maml
dataset: omniglot
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-3
  filters: 32
  lr: 1.0e-2
  schedule: one_cycle
  inner_lr: 0.4
  inner_steps: 3
  test_inner_steps: 10
  first_order: true
data:
  root: data
  ways: 5
  shots: 1
  queries: 5
  batch_size: 4
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 1000
  val_check_interval: 1000
