# Second-order MAML on Omniglot, with the network, transductive norm and settings of Finn et al.
# For 5 shots add: --data.shots 5
# For 20 ways add: --data.ways 20 --model.inner_steps 5 --data.batch_size 16
extends: omniglot_maml.yaml
model:
  norm: tbn
  backbone: conv4_finn
  filters: 64
  inner_lr: 2.0  # on the mean cross-entropy: the published 0.4 × 5 ways, and 0.1 × 20 ways
  first_order: false
data:
  batch_size: 32
