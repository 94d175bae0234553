# First-order MAML with MetaNorm on Few-shot DomainNet, with the settings of miniImageNet.
# For the paper's Eq. 11 add: --model.norm_options.scope example --model.inner_lr 0.02
extends: miniimagenet_maml.yaml
dataset: domainnet
data:
  target: painting
  split: disjoint
  shots: 1  # from each support domain
  queries: 15
  train_queries: null
