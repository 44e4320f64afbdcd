# The settings and parts under which runs were made. Each run records its edition, and is built with
# that edition's for ever. An edition lists what differs from the one before: to change a default
# here, add an edition. List a new setting in edition 1, with the value that does what was done
# without it.
1:
  training: {batch_size: 16, steps_per_epoch: null, patch_size: null, augment: null, lr: null,
    gradient_accumulation_steps: 1, ema: null, num_workers: 0, batched_transforms: false, init_from: null,
    discriminator_init_from: null, lr_milestones: null, checkpoint_minutes: 10.0, snapshot_every: null,
    snapshots_kept: null, favour_rare: null}
  system: {device: auto, seed: 0, precision: fp32, compile: false, memory_gb: null, scratch_gb: null}
  parts:
    optimizer: {_target: srforge.training.default_optimizer}
    lr_scheduler: {_target: srforge.training.WarmupCosine}
    training_runner: {_target: srforge.training.TrainingEpochRunner}
    validation_runner: {_target: srforge.training.ValidationEpochRunner}
    trainer: {_target: srforge.training.PyTorchTrainer}
2: {}  # Transforms declare their role and their units, where edition 1 tried them.
3:
  training: {batched_transforms: true}

# The defaults of release 0.1.0, whose runs and model files record none. Later ones record each
# default that is not here, so a new built-in needs no line, and any default may change. Never change
# a value. If a class below gains an option, list it with the value that does what was done without
# it. A class also has the options of its bases.
options:
  ERGAS: {scale: 1}
  LPIPS: {net: alex, weights: null}
  MGE: {per_channel: true, square_diff: true, eps: 1.0e-06}
  MSSSIM: {data_range: null, luma: null, crop_border: 0}
  PSNR: {data_range: null, luma: null, crop_border: 0}
  SAM: {unit: radians}
  SSIM: {window_size: 11, data_range: null, luma: null, crop_border: 0}
  TBE: {h_size: 11}
  BinaryCrossEntropy: {class_weights: null, eps: 1.0e-07, from_logits: false}
  Charbonnier: {epsilon: 0.001}
  ConfusionMetric: {threshold: null, from_logits: false}
  ConfusionRatio: {smooth: null, soft: false, classes: null, ignore: null}
  CorrectedLoss: {border: 3, do_correction: true}
  CrossEntropy: {class_weights: null, eps: 1.0e-12, from_logits: false, ignore: null}
  LossCombiner: {weight: 1.0}
  LossScheduler: {start_epoch: 0, weight: 1.0}
  Metric: {weight: 1.0, name: null, reduction: mean, aggregate: null}
  Regularizer: {penalty: identity, huber_delta: 1.0}
  TotalVariation: {anisotropic: false, eps: 1.0e-06}
  TverskyIndex: {alpha: 0.5, beta: 0.5}
  UncertaintyLoss: {family: laplace, logvar_clamp: [-14.0, 14.0]}
  VGGFeatureLoss: {net: vgg19, layers: null, criterion: l1, weights: null}
  protocol: {scale: null, levels: null, norm: null, classes: null, ignore: null}
  EDSR: {channels: 3, features: 64, blocks: 16, residual_scale: 1.0}
  FSRCNN: {channels: 3, features: 56, shrunk: 12, depth: 4}
  Bicubic: {levels: null}
  ChangeUNet: {channels: 3, classes: 2, features: 16, dropout: 0.2}
  Compact: {channels: 3, features: 32, depth: 4, log_var: false, gated: false}
  DSen2: {bands_60m: [], scale: null, features: 128, blocks: 6}
  HighResNet: {channels: 1, features: 64, blocks: 2, residual: true}
  Pretrained: {prefix: ''}
  RRDBNet: {channels: 3, features: 64, blocks: 23, growth: 32}
  UNetDiscriminatorSN: {channels: 3, features: 64}
  VGGStyleDiscriminator: {channels: 3, features: 64}
  ChooseClearestImages: {frames: lrs, masks: qms, alphas: alphas}
  Clamp: {min: 0.0, max: 1.0}
  Destandardize: {stats: null, mean: null, std: null}
  GaussianBlur: {probability: 1.0}
  GaussianNoise: {probability: 1.0, grey: false}
  IgnoreValue: {value: 255, fill: 0}
  JpegCompression: {probability: 1.0}
  Quantize: {levels: 255}
  RandomCrop: {fields: null}
  RandomFlipRotate: {rotate: true, fields: null}
  Resize: {scale: null, size: null, levels: null, edges: mirror}
  SelectBands: {output: null}
  StackBands: {bands: null}
  Standardize: {stats: null, mean: null, std: null}
  Threshold: {threshold: 0.5}
  ToFloat: {max_value: null}
  ToLuma: {data_range: 1.0, rounded: false}
  Dataset: {transforms: null, cache_dir: null}
  ImageFolders: {classes: null, ignore_colours: false, scale: null, masks: [], labels: [], label_map: null, max_value: null, channels: null,
    always_mask: [], include: null, exclude: null, allow_missing: false, aligned: true,
    value_scale: null, value_offset: null, nodata: null, region: null, gap: 0, window: null}
  LazyDataset: {classes: null, ignore_colours: false, depth: 0, masks: [], labels: [], label_map: null, max_value: null, channels: null,
    always_mask: [], include: null, exclude: null, aligned: true,
    value_scale: null, value_offset: null, nodata: null, region: null, gap: 0, window: null}
  SubsetDataset: {indices: null, start: null, stop: null}
  channel_mean_std: {channel_dim: 0, mask_field: null, max_samples: null, seed: 0}
  class_counts: {field: target, num_classes: 2, ignore_index: null, mask_field: null}
  field_report: {fields: null, max_samples: null, seed: 0, log: true}
  get_class_weights: {field: target, num_classes: 2, ignore_index: null, scheme: inverse_freq, mask_field: null}
  indices_with_coverage: {minimum: 0.5}
  spatial_sizes: {max_samples: null, seed: 0}
  value_range: {percentiles: [1.0, 99.0], channel_dim: 0, mask_field: null, max_samples: null, seed: 0,
    max_values: 1000000}
  BatchImageLogger: {fields: null, samples: 4, every: 1, value_range: [0.0, 1.0]}
  BatchImageSaver: {directory: null}
  EpochRunner: {device: auto, precision: fp32, postprocessor: null, hooks: null}
  GANTrainingRunner: {g_criterion: null, real_field: hr, fake_field: null}
  GradientClip: {norm_type: 2.0}
  LossLogger: {tracker: null}
  ProgressBar: {interval: 30.0}
  PyTorchModelSaver: {description: null, checkpoint_minutes: 10.0, snapshot_every: null, snapshots_kept: null}
  PyTorchTrainer: {lr_scheduler: null, stop_condition: null, hooks: null, ema: null, lr_scheduler_interval: null,
    check_schedules: true}
  R1GradientPenalty: {gamma: 10.0}
  TrainingEpochRunner: {gradient_accumulation_steps: 1, compile: false, cuda_graph: null}
  ValidationEpochRunner: {groups: null}
  ValidationLossDidNotImprove: {min_delta: 0}
  WarmupCosine: {warmup: 0.05, floor: 0.0}
  default_optimizer: {lr: null, kind: adamw}
  LocalTracker: {directory: null}
  TensorBoardTracker: {directory: null}
  WandbTracker: {project: null, name: null, entity: null, group: null, tags: null, config: null, mode: null,
    directory: null}
