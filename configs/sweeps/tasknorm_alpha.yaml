# TaskNorm under CNAPs on Meta-Dataset, whose support sets vary in size.
# An HTML or PDF report of these runs draws each layer's α against the support's size, as the TaskNorm paper does.
config: metadataset_cnaps.yaml
grid:
  seed_everything: [0]
  model.norm: [tasknorm_i, tasknorm_l]
