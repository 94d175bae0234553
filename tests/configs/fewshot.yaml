extends: generated_fewshot.yaml
model:
  norm_options: {hidden: 4}  # in a file, so that a test which changes the norm drops it
