# MAML and VERSA on miniImageNet, beside the same networks untrained.
data: {queries: 5, train_queries: 5, batch_size: 2, val_episodes: 50, test_episodes: 200}
trainer: {max_steps: 1000, val_check_interval: 500, gradient_clip_val: 5.0}
grid:
  seed_everything: [0]
  experiment:
    maml:
      config: miniimagenet_maml.yaml
      model: {equal_head: true, inner_steps: 3, test_inner_steps: 3}
    versa:
      config: miniimagenet_versa.yaml
      model: {filters: 32, lr: 1.0e-3, torch_dropout: true}
  model.norm: [metanorm, metabn]
  training:
    trained: {}
    untrained: {model.lr: 0, trainer.max_steps: 1}
