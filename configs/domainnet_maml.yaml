# First-order MAML with MetaNorm on Few-shot DomainNet, with the settings of miniImageNet.
# For the paper's Eq. 11, take domainnet_protonet.yaml: MAML from scratch is fragile in the example scope.
extends: miniimagenet_maml.yaml
dataset: domainnet
data:
  target: painting
  split: disjoint
  shots: 1  # from each support domain
  queries: 15
  train_queries: null
