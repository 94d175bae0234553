# VERSA on Omniglot.
config: omniglot_versa_short.yaml
grid:
  seed_everything: [0]
  model.norm: [metanorm, tbn]
