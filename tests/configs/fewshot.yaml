extends: generated_fewshot.yaml
model:
  norm_options: {hidden: 4}  # in a file, so that a test which changes the norm drops it
  kl_weight: 1.0e-3
  lr: 3.0e-3
  hypernet_lr: null
