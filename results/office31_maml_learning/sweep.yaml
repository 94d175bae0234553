# MAML across the domains of Office-31, beside the same networks untrained. Set --data.root.
config: folder_fewshot_domains.yaml
algorithm: maml
model: {equal_head: true, inner_lr: 0.1, inner_steps: 1, test_inner_steps: 1, lr: 3.0e-4}
data: {target: webcam, image_size: 64}
trainer: {val_check_interval: 100}
grid:
  seed_everything: [0]
  norm:
    frozen: {model.norm: frozen}
    metanorm_gated:
      model:
        norm: metanorm_gated
        norm_options: {scope: example, layers: 10, hidden: 32, kl_target: computed}
        kl_weight: 0.1
  training:
    trained: {}
    untrained: {model.lr: 0, trainer.max_steps: 1}
