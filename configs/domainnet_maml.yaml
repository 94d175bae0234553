# First-order MAML with MetaNorm on Few-shot DomainNet, with the settings of miniImageNet.
# For the paper's Eq. 11 add: --model.norm_options.scope example --model.inner_lr 0.02
algorithm: maml
dataset: domainnet
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-3
  filters: 32
  lr: 1.0e-3
  inner_lr: 0.05  # on the mean cross-entropy: Finn's 0.01 × 5 ways
  inner_steps: 5
  test_inner_steps: 10
  first_order: true
data:
  root: data
  target: painting
  split: disjoint
  ways: 5
  shots: 1  # from each support domain
  queries: 15
  batch_size: 4
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 60000
  val_check_interval: 1000
