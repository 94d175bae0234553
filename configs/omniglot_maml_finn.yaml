# Second-order MAML on Omniglot, with the network, transductive norm and settings of Finn et al.
# For 5 shots add: --data.shots 5
# For 20 ways add: --data.ways 20 --model.inner_steps 5 --data.batch_size 16
algorithm: maml
dataset: omniglot
seed_everything: 0
model:
  norm: tbn
  backbone: conv4_finn
  filters: 64
  lr: 1.0e-3
  inner_lr: 2.0  # on the mean cross-entropy: the published 0.4 × 5 ways, and 0.1 × 20 ways
  inner_steps: 1
  test_inner_steps: 10
  first_order: false
data:
  root: data
  ways: 5
  shots: 1
  queries: null  # as many as shots
  batch_size: 32
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 60000
  val_check_interval: 1000
