# White cells at 64 px, with each lab left out in turn. Give the folder of the labs with --data.root.
config: folder_sites.yaml
data: {image_size: 64}
trainer: {max_steps: 60, precision: bf16-mixed}
grid:
  data.target: [barcelona, bccd, cellavision, jiangxi]
  norm:
    metanorm_site: {model.norm: metanorm_site, tests: {data.site_images: [0]}}
    frozen: {model.norm: frozen}
