bands_20m: [B05, B06, B07, B8A, B11, B12]
bands_60m: [B01, B09]
held_out: ["*_43_14", "*_56_35"]
_patches: &patches
  root: data/sentinel2
  mappings: {lrs: B*.tif, hr: [B05, B06, B07, B8A, B11, B12, B01, B09]}
  max_value: 10000
  transforms: {_target: Resize, params: {scale: 0.5}, io: {inputs: {image: lrs}}}
model:
  _target: DSen2
  params:
    bands_10m: [B02, B03, B04, B08]
    bands_20m: ${bands_20m}
    bands_60m: ${bands_60m}
    scale: 2
    features: 32
    blocks: 2
  io: {inputs: {lrs: lrs}, outputs: sr}
dataset:
  training: {_target: LazyMultiSpectralDataset, params: {<<: *patches, exclude: "${held_out}"}}
  validation: {_target: LazyMultiSpectralDataset, params: {<<: *patches, include: "${held_out}"}}
loss: {_target: L1, io: {inputs: {x: sr, y: hr}}}
validation_metrics:
  _target: LossCombiner
  params:
    losses:
      - {_target: PSNR}
      - {_target: ERGAS, params: {scale: 2, weight: 0}}
  io: {inputs: {x: sr, y: hr}}
training: {epochs: 4, steps_per_epoch: 100, batch_size: 8, patch_size: 24}
