# Few-shot learning across your own <domain>/<class>/<image> folders, by cosine. Set --data.root and --data.target.
extends: folder_fewshot_domains.yaml
model:
  cosine_scale: 10
