extends: folder_fewshot.yaml
model:
  cosine_scale: 10
