# There is one scene with a target, so this proves the path and not the model.
model:
  _target: HighResNet
  params: {scale: 3, features: 8, blocks: 1}
  io: {inputs: {lrs: lrs, alphas: alphas}, outputs: sr}
dataset:
  training:
    _target: LazyDataset
    params:
      root: data/probav/train
      depth: 1
      mappings: {lrs: LR*.png, qms: QM*.png, hr: HR.png, hr_mask: SM.png}
      masks: [qms, hr_mask]
      transforms: {_target: ChooseClearestImages, params: {count: 9}}
  validation: ${ref:dataset.training}
loss:
  _target: CorrectedLoss
  params: {base_metric: {_target: L1}, name: cL1}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
validation_metrics:
  _target: protocol
  params: {name: probav}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
training: {epochs: 2, steps_per_epoch: 30, batch_size: 4, patch_size: 48}
