# What `mnorm list` prints. It is kept apart from the classes so that the command need not import torch.
# A test checks the names and the bracketed traits against the classes.
start:
  generated_fewshot.yaml: "The demo: synthetic images, a minute on a CPU."
  pacs_metanorm.yaml: PACS. On a CPU, use pacs_metanorm_short.yaml.
  omniglot_protonet_short.yaml: Few-shot learning on Omniglot, for a CPU.
  folder_classes.yaml: A classifier of your <class>/<image> folders.
  folder_fewshot.yaml: Few-shot learning on the same folders.
  folder_domains.yaml: "Domain generalization: <domain>/<class>/<image>."
  folder_sites.yaml: The same, plus a new domain's unlabelled images.
norms:
  none: No normalization, only a scale and a shift.
  cbn: Conventional batch norm, with running moments at test.
  frozen: The pretrained network's running moments, never updated.
  adabn: AdaBN, which is cbn with a site's or support set's moments at test.
  tbn: The batch's own moments, at test too. [transductive]
  brn: Batch renormalization.
  ln: Layer norm.
  in: Instance norm.
  gn: Group norm.
  rn: Reptile norm, with the moments of the support set and one query. [few-shot only]
  metabn: The support set's moments, for support and queries alike. [few-shot only]
  tasknorm_i: TaskNorm, which blends the support set's moments with instance moments. [few-shot only]
  tasknorm_l: TaskNorm with layer moments. [few-shot only]
  tasknorm_r: TaskNorm with running moments. [few-shot only]
  metanorm: MetaNorm, whose hypernetworks infer a correction to the moments.
  metanorm_direct: MetaNorm in the paper's form. Tied to one image size.
  metanorm_gated: MetaNorm with a gate for each channel. The cheapest form.
  metanorm_site: MetaNorm for a new site, from any number of its images.
  ibn_a: IBN-a, with instance norm on half the channels in a ResNet's first stages.
  ibn_b: IBN-b, with instance norm in a ResNet's stem and after two residual sums.
  dsbn: A batch norm for each source domain. [domains only]
  sn: Switchable norm, a learned mixture of instance, layer and batch moments.
  dson: For each source domain, a learned mixture of instance and batch moments. [domains only]
  mixstyle: MixStyle, which in training mixes each image's feature statistics with another's.
  dsu: DSU, which in training adds noise to each image's feature statistics.
  instcal: InstCal, a learned mixture of running and instance moments for each channel.
  iabn: Running moments, moved toward an image's own where those differ by more than chance.
  native: The backbone's own layers, whatever they are. For ViT, ConvNeXt and others without batch norm.
algorithms:
  protonet: Prototypical networks.
  maml: MAML, first or second order.
  versa: VERSA, which infers a distribution over classifiers.
  cnaps: CNAPs, which adapts a frozen ResNet-18 with FiLM layers.
  pretraining: A classifier of all training classes, to pretrain a backbone for the algorithms above.
  domain_generalization: A classifier trained on source domains, for an unseen domain.
  site_adaptation: Such a classifier, adapted to a site's unlabelled images.
datasets:
  pacs: PACS, with one domain left out.
  officehome: Office-Home, with one domain left out.
  omniglot: Omniglot, in episodes.
  miniimagenet: miniImageNet, in episodes.
  metadataset: Meta-Dataset, in episodes of variable ways and shots.
  domainnet: Few-shot DomainNet, with unseen classes and an unseen domain.
  folder_classes: Your own <class>/<image> folders, for an ordinary classifier.
  folder_fewshot: Your own <class>/<image> folders, in episodes.
  folder_domains: Your own <domain>/<class>/<image> folders, with one domain left out.
  folder_sites: The same folders, with a few unlabelled images of the one left out.
  folder_fewshot_domains: The same folders, with unseen classes and an unseen domain.
  generated_fewshot: Synthetic glyphs, in episodes.
  generated_domains: Synthetic glyphs, with one domain left out.
  generated_sites: Synthetic glyphs, with unlabelled images of the domain left out.
  generated_fewshot_domains: Synthetic glyphs, with unseen classes and an unseen domain.
