# ProtoNets with MetaNorm on Omniglot, short enough for a CPU. docs/results.md measures it.
extends: omniglot_protonet.yaml
model:
  lr: 1.0e-2
  hypernet_lr: 1.0e-3
  schedule: one_cycle
trainer:
  max_steps: 1000
