# The paper's own MetaNorm on PACS' sketches, at 112 px and 200 steps. Give the official lists with --data.lists.
config: pacs_metanorm_paper.yaml
data: {image_size: 112}
trainer: {max_steps: 200}
grid:
  seed_everything: [0, 1, 2]
  data.target: [sketch]
  model.norm: [metanorm_direct]
