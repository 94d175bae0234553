# A small search on white blood cells from four labs, with the lab bccd held out. Give the images with --data.root.
config: folder_domains.yaml
model: {choose_by: accuracy}
data: {augment: true, target: bccd, image_size: 64, batch_size: 18, even_classes: false}
trainer: {max_steps: 15}
grid:
  model.norm: [frozen, instcal, metanorm_gated]
search:
  trials: 8
  space:
    model.lr: {log: [3.0e-5, 3.0e-3]}
    model.head_lr: {log: [1.0e-3, 3.0e-2]}
  by_norm:
    instcal: {model.hypernet_lr: {log: [1.0e-4, 1.0e-2]}}
    metanorm_gated: {model.hypernet_lr: {log: [1.0e-4, 1.0e-2]}}
