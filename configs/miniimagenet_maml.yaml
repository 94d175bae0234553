# First-order MAML with MetaNorm on miniImageNet, as in Appendix D of the MetaNorm paper.
# For 5 shots add: --data.shots 5
algorithm: maml
dataset: miniimagenet
seed_everything: 0
model:
  norm: metanorm
  filters: 32
  lr: 1.0e-3
  inner_lr: 0.05  # on the mean cross-entropy: Finn's 0.01 × 5 ways
  inner_steps: 5
  test_inner_steps: 10
  first_order: true
data:
  root: data
  ways: 5
  shots: 1
  queries: null  # as many as shots
  train_queries: 15
  batch_size: 4
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 60000
  val_check_interval: 1000
