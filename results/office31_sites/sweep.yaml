# Office-31 at 64 px from dslr and webcam. Give its folder with --data.root.
config: folder_sites.yaml
data: {image_size: 64}
trainer: {max_steps: 60, val_check_interval: 60, precision: bf16-mixed}
grid:
  data.target: [amazon]
  model.norm: [frozen, metanorm_site]
