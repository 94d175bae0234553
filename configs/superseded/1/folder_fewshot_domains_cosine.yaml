extends: folder_fewshot_domains.yaml
model:
  cosine_scale: 10
