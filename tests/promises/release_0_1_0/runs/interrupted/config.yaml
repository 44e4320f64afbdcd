# The config of this run, with overrides and defaults applied. It reruns the experiment.
model:
  _target: Compact
  params: {scale: 2, features: 4}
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
training: {epochs: 4, batch_size: 16, steps_per_epoch: 10, patch_size: 16, augment: null,
  lr: 0.003, gradient_accumulation_steps: 1, ema: 0.9, num_workers: 0, init_from: null}
hooks:
- _target: GradientClip
  params: {max_norm: 0.01}
stop_condition:
  _target: ValidationLossDidNotImprove
  params: {patience: 5}
optimizer: {_target: srforge.training.default_optimizer}
lr_scheduler: {_target: srforge.training.WarmupCosine}
training_runner: {_target: srforge.training.TrainingEpochRunner}
validation_runner: {_target: srforge.training.ValidationEpochRunner}
trainer: {_target: srforge.training.PyTorchTrainer}
system: {device: auto, seed: 0, precision: fp32, compile: false}
_fingerprint: sha256:b7d4f0abedf9e4cbe1dc8f73
_fingerprint_without_paths: sha256:2c750bfe35dd6d0c074a0037
_data:
  dataset.training: {samples: 3, files: 'sha256:1b26e648a23dcb44b7ef6972'}
  dataset.validation: {samples: 2, files: 'sha256:c8ecb6d96cf9fd530714af8d'}
