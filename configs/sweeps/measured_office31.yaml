# The Office-31 table of docs/results.md. Set --data.root.
config: folder_fewshot_domains.yaml
data: {image_size: 84}
trainer: {precision: bf16-mixed}
grid:
  seed_everything: [0]
  data.target: [webcam]
  norm:
    frozen: {model.norm: frozen}
    tbn: {model.norm: tbn}
    metabn: {model.norm: metabn}
    tasknorm_i: {model.norm: tasknorm_i}
    metanorm_support: {model.norm: metanorm, model.norm_options.scope: support}
    metanorm_example: {model.norm: metanorm, model.norm_options.scope: example}
