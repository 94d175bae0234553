# VERSA with MetaNorm on miniImageNet, as in Appendix D of the MetaNorm paper.
# For 5 shots add: --data.shots 5 --model.lr 1.0e-4 --model.kl_weight 1.0e-3 --trainer.max_steps 100000
algorithm: versa
dataset: miniimagenet
seed_everything: 0
model:
  norm: metanorm
  backbone: conv5_versa
  filters: 64
  lr: 2.5e-4
  samples: 10
by_norm:
  metanorm: {kl_weight: 1.0e-2}
  metanorm_direct: {kl_weight: 1.0e-2}
  metanorm_gated: {kl_weight: 1.0e-2}
data:
  root: data
  ways: 5
  shots: 1
  queries: null  # as many as shots
  train_queries: 15
  batch_size: 8
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 150000
  val_check_interval: 1000
