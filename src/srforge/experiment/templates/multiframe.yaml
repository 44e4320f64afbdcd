# Multi-frame super-resolution, laid out as PROBA-V is. It trains as written, on synthetic scenes.
# For real data, edit the lines marked CHANGE. Then: srforge check multiframe.yaml
data: <data>  # CHANGE: holds the folders named below, each with a folder per scene
files: {lrs: LR*.png, qms: QM*.png, hr: HR.png, hr_mask: SM.png}  # CHANGE: frames, target, masks
clearest:
  _target: ChooseClearestImages
  params: {count: 4}  # CHANGE: frames to keep; 9 or more for real scenes

model:
  _target: HighResNet
  params: {scale: 3, features: 16, blocks: 1}  # CHANGE: the paper has 64 features and 2 blocks
  io: {inputs: {lrs: lrs, alphas: alphas}, outputs: sr}  # alphas tells frames from padding
dataset:
  training:
    _target: LazyDataset
    params: {root: "${data}/training", mappings: "${files}", masks: [qms, hr_mask], transforms: "${clearest}"}
  validation:
    _target: LazyDataset
    params: {root: "${data}/validation", mappings: "${files}", masks: [qms, hr_mask], transforms: "${clearest}"}
loss:  # L1 at the best shift, with the difference in brightness removed, over clear pixels
  _target: CorrectedLoss
  params: {base_metric: {_target: L1}, border: 3, name: cL1}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
validation_metrics:  # cPSNR and cSSIM
  _target: protocol
  params: {name: probav}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
training:
  epochs: 4  # CHANGE: real scenes need tens of thousands of steps
  steps_per_epoch: 50
  batch_size: 8
  patch_size: 48  # target pixels; a multiple of the scale
