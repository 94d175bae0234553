# ProtoNets with MetaNorm on Omniglot, short enough for a CPU. docs/results.md measures it.
extends: omniglot_protonet.yaml
model:
  lr: 1.0e-2
  schedule: one_cycle
by_norm:
  metanorm: {hypernet_lr: 1.0e-3}
  metanorm_direct: {hypernet_lr: 1.0e-3}
  metanorm_gated: {hypernet_lr: 1.0e-3}
trainer:
  max_steps: 1000
