# Few-shot learning across Office-31's domains. Set --data.root. Seed 1 ran with --trainer.precision bf16-mixed.
config: folder_fewshot_domains.yaml
data: {image_size: 84, val_episodes: 100}
trainer: {val_check_interval: 100}
grid:
  seed_everything: [0, 1]
  data.target: [amazon, dslr, webcam]
  norm:
    untrained: {model.norm: frozen, model.lr: 0, trainer.max_steps: 1}
    frozen: {model.norm: frozen}
    tasknorm_i: {model.norm: tasknorm_i, model.lr: 1.0e-3}  # each norm has the learning rate that validated better
    metanorm_gated:
      model:
        norm: metanorm_gated
        norm_options: {scope: example, layers: 10, hidden: 32, kl_target: computed}
        kl_weight: 0.1
