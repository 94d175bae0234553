# ProtoNets with MetaNorm on Few-shot DomainNet. The paper gives no settings, so these follow miniImageNet's.
# For the paper's Eq. 11 add: --model.norm_options.scope example
algorithm: protonet
dataset: domainnet
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-4
  filters: 32
  lr: 1.0e-3
data:
  root: data
  target: painting
  split: disjoint
  ways: 5
  shots: 1  # from each support domain
  queries: 15
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 60000
  val_check_interval: 1000
