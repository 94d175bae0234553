# folder_fewshot.yaml with MetaNorm. Set --data.root.
extends: folder_fewshot.yaml
model:
  norm: metanorm
