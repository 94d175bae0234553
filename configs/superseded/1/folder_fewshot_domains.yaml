extends: folder_fewshot.yaml
dataset: folder_fewshot_domains
data:
  target: null
