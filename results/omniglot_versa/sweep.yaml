# VERSA on Omniglot.
config: omniglot_versa_short.yaml
model: {torch_dropout: true}
grid:
  seed_everything: [0]
  model.norm: [metanorm, tbn]
