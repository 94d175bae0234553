# ProtoNets with MetaNorm on Omniglot, trained with 60 ways as Snell et al. did.
# It has not been run at this length. omniglot_protonet_short.yaml is the recipe that was measured.
algorithm: protonet
dataset: omniglot
seed_everything: 0
model:
  norm: metanorm
  filters: 32  # as in the MetaNorm paper; Snell et al. have 64
  lr: 1.0e-3
  schedule: halving
  halve_every: 2000
by_norm:
  metanorm: {kl_weight: 1.0e-4}
  metanorm_direct: {kl_weight: 1.0e-4}
  metanorm_gated: {kl_weight: 1.0e-4}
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
  max_steps: 20000
  val_check_interval: 500
