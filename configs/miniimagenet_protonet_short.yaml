# ProtoNets with gated MetaNorm on miniImageNet, short enough for a CPU.
# Its _tuned form takes longer, and learns far more.
extends: miniimagenet_protonet.yaml
model:
  norm: metanorm_gated  # validates above metanorm, and costs less
  cosine_scale: 10  # learns faster than the paper's squared distance
  lr: 3.0e-3
  schedule: one_cycle
by_norm:
  metanorm_gated: {norm_options: {hidden: 32, kl_target: computed}, kl_weight: 0.1, hypernet_lr: 1.0e-3}
  metanorm: {hypernet_lr: 1.0e-3}
  metanorm_direct: {hypernet_lr: 1.0e-3}
data:
  train_ways: null
trainer:
  max_steps: 2000
