# The first stage on miniImageNet, tested as ProtoNets with 1 and 5 shots.
config: miniimagenet_pretraining.yaml
trainer: {precision: bf16-mixed}
tests:
  data.shots: [1, 5]
grid:
  seed_everything: [0]
