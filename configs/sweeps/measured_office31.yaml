# The Office-31 table of docs/tuning.md: two learning rates for each norm. Set --data.root.
config: folder_fewshot_domains_cosine.yaml
data: {image_size: 84, val_episodes: 200}
trainer: {precision: bf16-mixed, val_check_interval: 200}
grid:
  seed_everything: [0]
  data.target: [webcam]
  model.lr: [1.0e-4, 1.0e-3]
  norm:
    metanorm_example: {model.norm: metanorm, model.norm_options.scope: example}
    metanorm_support: {model.norm: metanorm, model.norm_options.scope: support}
    frozen: {model.norm: frozen}
    tbn: {model.norm: tbn}
    metabn: {model.norm: metabn}
    tasknorm_i: {model.norm: tasknorm_i}
