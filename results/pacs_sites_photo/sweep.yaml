# PACS at 64 px from photos alone, read as plain folders. Give them with --data.root.
config: folder_sites.yaml
data: {sources: [photo], target: art_painting, image_size: 64}
trainer: {max_steps: 60, val_check_interval: 60, precision: bf16-mixed}
grid:
  model.norm: [frozen, metanorm_site, tasknorm_i]
tests:
  data.target: [cartoon, sketch]
