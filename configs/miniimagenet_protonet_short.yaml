# ProtoNets with MetaNorm on miniImageNet, short enough for a CPU. Its _tuned form takes longer, and learns far more.
extends: miniimagenet_protonet.yaml
model:
  norm_options: {gated: true, hidden: 32, kl_target: computed}  # validates above the paper's form, and costs less
  kl_weight: 0.1
  cosine_scale: 10  # learns faster than the paper's squared distance
  lr: 3.0e-3
  hypernet_lr: 1.0e-3
  schedule: one_cycle
data:
  train_ways: null
trainer:
  max_steps: 2000
