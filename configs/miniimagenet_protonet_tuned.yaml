# ProtoNets with gated MetaNorm on miniImageNet, with the recipe that validated best. It is not the paper's.
# docs/results.md measures it.
extends: miniimagenet_protonet_short.yaml
model:
  backbone: conv4_no_last_relu
data:
  train_ways: 20
  train_queries: 5
  val_episodes: 400
trainer:
  max_steps: 6000
