# Change detection, laid out as LEVIR-CD is. It trains as written, on synthetic pairs.
# For real data, edit the lines marked CHANGE. Then: srforge check change.yaml
data: <data>  # CHANGE: holds the folders named below

model:
  _target: ChangeUNet
  io: {inputs: {before: before, after: after}, outputs: logits}
postprocessing:  # the probability of change
  - {_target: Softmax, io: {inputs: {image: logits}, outputs: change}}
  - {_target: SelectChannels, params: {channels: 1}, io: {inputs: {image: change}}}
dataset:
  training:
    _target: ImageFolders
    params:
      folders: {before: "${data}/training/A", after: "${data}/training/B", label: "${data}/training/label"}  # CHANGE
      labels: [label]
      label_map: {255: 1}  # CHANGE: stored value to class
  validation:
    _target: ImageFolders
    params:
      folders: {before: "${data}/validation/A", after: "${data}/validation/B", label: "${data}/validation/label"}  # CHANGE
      labels: [label]
      label_map: ${dataset.training.params.label_map}
class_weights:  # change is rare, so it counts for more
  _target: get_class_weights
  params: {dataset: "${ref:dataset.training}", field: label, num_classes: 2}
loss:
  _target: LossCombiner
  params:
    losses:
      - _target: CrossEntropy
        params: {class_weights: "${ref:class_weights}", from_logits: true}
        io: {inputs: {x: logits, y: label}}
      - {_target: DiceLoss, io: {inputs: {x: change, y: label}}}
validation_metrics: {_target: protocol, params: {name: binary}, io: {inputs: {x: change, y: label}}}
training: {epochs: 4, steps_per_epoch: 30, batch_size: 8, patch_size: 32}  # CHANGE: far more, patches of 256
