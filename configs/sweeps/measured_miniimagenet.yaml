# A quicker form of measured_miniimagenet_tuned.yaml, with the short recipe.
config: miniimagenet_protonet_short.yaml
tests:
  data.shots: [1, 5]
grid:
  seed_everything: [0]
  model.norm: [metanorm, metabn]
