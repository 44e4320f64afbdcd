# The config of this run, with overrides and defaults applied. It reruns the experiment.
model:
  _target: Compact
  params: {scale: 2, features: 4, depth: 1}
  io:
    inputs: {image: lr}
    outputs: sr
dataset:
  training:
    _target: ImageFolders
    params:
      folders: {hr: data/train}
      scale: 2
  validation:
    _target: ImageFolders
    params:
      folders: {hr: data/val}
      scale: 2
  test:
    _target: ImageFolders
    params:
      folders: {hr: data/test}
      scale: 2
loss:
  _target: Charbonnier
  io:
    inputs: {x: sr, y: hr}
validation_metrics:
  _target: protocol
  params: {name: sr-y, scale: 2}
  io:
    inputs: {x: sr, y: hr}
optimizer:
  _target: torch.optim.AdamW
  params: {lr: 0.01}
training:
  epochs: 2
  batch_size: 16
  steps_per_epoch: 10
  patch_size: 16
  augment: null
  lr: null
  gradient_accumulation_steps: 1
  ema: 0.9
  num_workers: 0
  init_from: null
  discriminator_init_from: null
  lr_milestones: [16]
  checkpoint_minutes: 10.0
  snapshot_every: 12
  snapshots_kept: null
system: {device: cpu, seed: 0, precision: fp32, compile: false, memory_gb: null, scratch_gb: null}
training_runner: {_target: srforge.training.TrainingEpochRunner}
validation_runner: {_target: srforge.training.ValidationEpochRunner}
trainer: {_target: srforge.training.PyTorchTrainer}
_fingerprint: sha256:d833a2566bd9ba2e5610f53e
_fingerprint_without_paths: sha256:b8d39c2ec326cbca851b4223
_data:
  dataset.training: {samples: 3, files: 'sha256:1b26e648a23dcb44b7ef6972'}
  dataset.validation: {samples: 2, files: 'sha256:c8ecb6d96cf9fd530714af8d'}
_defaults:
  edition: 2
  options: {}
