# Sharpening Sentinel-2's coarse bands. It trains as written, on synthetic scenes.
# For real data, edit the lines marked CHANGE. Then: srforge check multispectral.yaml
data: <data>  # CHANGE: holds the folders named below, each with a folder of band files per scene
coarse: [B05, B06, B07, B8A, B11, B12]  # CHANGE: the bands to sharpen
files: {lrs: B*.tif, hr: "${coarse}"}  # CHANGE: every input band, and the targets
halve:  # There is no finer truth, so the model learns to undo a reduction by 2.
  _target: Resize
  params: {scale: 0.5}
  io: {inputs: {image: lrs}}

model:
  _target: DSen2
  params:  # CHANGE: the paper has 128 features and 6 blocks
    {bands_10m: [B02, B03, B04, B08], bands_20m: "${coarse}", scale: 2, features: 32, blocks: 2}
  io: {inputs: {lrs: lrs}, outputs: sr}
dataset:  # CHANGE max_value: the stored number that stands for a reflectance of 1
  training:
    _target: LazyMultiSpectralDataset
    params: {root: "${data}/training", mappings: "${files}", max_value: 10000, transforms: "${halve}"}
  validation:
    _target: LazyMultiSpectralDataset
    params: {root: "${data}/validation", mappings: "${files}", max_value: 10000, transforms: "${halve}"}
loss:
  _target: L1
  io: {inputs: {x: sr, y: hr}}  # add y_mask: hr_mask here and below if the files have no-data
validation_metrics:  # PSNR and SSIM for each band, SAM and ERGAS across them
  _target: protocol
  params: {name: multispectral, scale: 2}
  io: {inputs: {x: sr, y: hr}}
training:
  epochs: 4  # CHANGE: real scenes need thousands of steps
  steps_per_epoch: 50
  batch_size: 8
  patch_size: 24
