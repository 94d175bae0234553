# The ProtoNets table of docs/results.md: each norm is trained once with 1 shot, and tested in four settings.
config: omniglot_protonet.yaml
model: {schedule: one_cycle, lr: 1.0e-2, hypernet_lr: 1.0e-3}
trainer: {max_steps: 1000}
tests:
  data.ways: [5, 20]
  data.shots: [1, 5]
grid:
  seed_everything: [0]
  model.norm: [metanorm, metabn, tasknorm_i, tbn, cbn, metanorm_direct]
