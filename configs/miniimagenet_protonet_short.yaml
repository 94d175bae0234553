# ProtoNets with MetaNorm on miniImageNet, short enough for a CPU. docs/results.md measures it.
extends: miniimagenet_protonet.yaml
model:
  cosine_scale: 10  # learns faster than the paper's squared distance
  lr: 3.0e-3
  hypernet_lr: 1.0e-3
  schedule: one_cycle
data:
  train_ways: null
trainer:
  max_steps: 2000
