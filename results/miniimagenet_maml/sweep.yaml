# MAML on miniImageNet with 1 shot, from scratch, on 20,000 tasks.
config: miniimagenet_maml_tuned.yaml
grid:
  seed_everything: [0]
  model.norm: [metabn, metanorm_gated]
