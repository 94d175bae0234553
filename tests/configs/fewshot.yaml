extends: generated_fewshot.yaml
model:
  norm: metanorm
  lr: 3.0e-3
by_norm:
  metanorm: {norm_options: {hidden: 4}, hypernet_lr: null}
  metanorm_direct: {norm_options: {hidden: 4}, hypernet_lr: null}
  metanorm_gated: {norm_options: {hidden: 4}}
