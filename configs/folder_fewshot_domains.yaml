# Few-shot learning across your own <domain>/<class>/<image> folders. Set --data.root and --data.target.
# Prefer folder_fewshot_domains_cosine.yaml: the squared distance used here trains pretrained features badly.
extends: folder_fewshot.yaml
dataset: folder_fewshot_domains
data:
  target: null
