# folder_fewshot_domains.yaml with MetaNorm. Set --data.root and --data.target.
extends: folder_fewshot_domains.yaml
model:
  norm: metanorm
