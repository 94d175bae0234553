# The width of MetaNorm's hypernetworks, under MAML on miniImageNet (Table 17 of its paper).
config: miniimagenet_maml.yaml
data:
  train_queries: 25
grid:
  seed_everything: [0, 1, 2]
  data.shots: [1, 5]
  model.norm: [metanorm_direct, metanorm]
  model.norm_options.hidden: [64, 128, 256, 512, 1024]
