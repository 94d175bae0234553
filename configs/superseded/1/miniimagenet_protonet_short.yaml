extends: miniimagenet_protonet.yaml
model:
  cosine_scale: 10
  lr: 3.0e-3
  hypernet_lr: 1.0e-3
  schedule: one_cycle
data:
  train_ways: null
trainer:
  max_steps: 2000
