_tiles: &tiles
  folders: {before: data/levir_cd/A, after: data/levir_cd/B, label: data/levir_cd/label}
  labels: [label]
  label_map: {255: 1}
model:
  _target: ChangeUNet
  io: {inputs: {before: before, after: after}, outputs: logits}
postprocessing:
  - {_target: Softmax, io: {inputs: {image: logits}, outputs: change}}
  - {_target: SelectChannels, params: {channels: 1}, io: {inputs: {image: change}}}
dataset:
  training: {_target: ImageFolders, params: {<<: *tiles, exclude: test_*}}
  validation: {_target: ImageFolders, params: {<<: *tiles, include: test_*}}
class_weights:
  _target: srforge.dataset.stats.get_class_weights
  params: {dataset: "${ref:dataset.training}", field: label, num_classes: 2}
criterion:
  _target: srforge.metrics.classification.CrossEntropy
  params: {class_weights: "${ref:class_weights}", from_logits: true}
  io: {inputs: {x: logits, y: label}}
loss:
  _target: LossCombiner
  params:
    losses:
      - ${ref:criterion}
      - {_target: DiceLoss, io: {inputs: {x: change, y: label}}}
validation_metrics: {_target: protocol, params: {name: binary}, io: {inputs: {x: change, y: label}}}
training: {epochs: 4, steps_per_epoch: 50, batch_size: 8, patch_size: 64}
