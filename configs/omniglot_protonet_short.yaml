# ProtoNets with MetaNorm on Omniglot as docs/results.md measured them: omniglot_protonet.yaml in one short cycle.
algorithm: protonet
dataset: omniglot
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-4
  filters: 32
  lr: 1.0e-2
  hypernet_lr: 1.0e-3
  schedule: one_cycle
data:
  root: data
  ways: 5
  shots: 1
  queries: 15
  train_ways: 60
  train_queries: 5
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 1000
  val_check_interval: 500
