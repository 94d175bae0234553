# VERSA with MetaNorm on Omniglot, with the network and settings of Gordon et al.
# It has not been run at this length. omniglot_versa_short.yaml is the recipe that was measured.
# For 5 shots add: --data.shots 5
# For 20 ways and 1 shot add: --data.ways 20 --trainer.max_steps 100000
# For 20 ways and 5 shots add: --data.ways 20 --data.shots 5 --trainer.max_steps 60000
algorithm: versa
dataset: omniglot
seed_everything: 0
model:
  norm: metanorm_gated  # validates as well as metanorm, in well under half the time
  backbone: conv4_versa
  filters: 64
  lr: 1.0e-4
  samples: 10
by_norm:
  metanorm_gated: {norm_options: {hidden: 32, kl_target: computed}, kl_weight: 0.1}
data:
  root: data
  ways: 5
  shots: 1
  queries: null  # as many as shots
  train_queries: 15
  batch_size: 16
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 80000
  val_check_interval: 1000
