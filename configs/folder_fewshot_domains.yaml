# Few-shot learning across your own <domain>/<class>/<image> folders. Set --data.root and --data.target.
extends: folder_fewshot.yaml
dataset: folder_fewshot_domains
data:
  target: null
