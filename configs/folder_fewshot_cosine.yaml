# Few-shot learning on your own <class>/<image> folders, by the cosine of pretrained features. Set --data.root.
extends: folder_fewshot.yaml
model:
  cosine_scale: 10
