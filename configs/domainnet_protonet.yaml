# ProtoNets with MetaNorm on Few-shot DomainNet. The paper gives no settings, so these follow miniImageNet's.
# For the paper's Eq. 11 add: --model.norm_options.scope example
extends: miniimagenet_protonet.yaml
dataset: domainnet
data:
  target: painting
  split: disjoint
  shots: 1  # from each support domain
  train_ways: null
  train_queries: null
