# Accuracy against the queries in a training episode, on miniImageNet (Figure 2 of the MetaNorm paper).
data:
  train_ways: 5  # so that the target sets hold 25 to 175 images
grid:
  seed_everything: [0, 1, 2]
  learner:
    protonet: {config: miniimagenet_protonet.yaml}
    maml: {config: miniimagenet_maml.yaml}
    versa: {config: miniimagenet_versa.yaml}
  data.shots: [1, 5]
  model.norm: [tbn, metanorm_direct, metanorm]
  data.train_queries: [5, 10, 15, 20, 25, 30, 35]
