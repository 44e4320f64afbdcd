# Sharpening Sentinel-2's coarse bands. It trains as written, on synthetic scenes.
# For real data, edit the lines marked CHANGE. Then: srforge check multispectral.yaml
data: <data>  # CHANGE: holds the folders named below, each with unpacked .SAFE products
coarse: [B05, B06, B07, B8A, B11, B12]  # CHANGE: the bands to sharpen
bands: {lrs: [B02, B03, B04, B08, B05, B06, B07, B8A, B11, B12], hr: "${coarse}"}  # CHANGE
halve:  # There is no finer truth, so the model learns to undo a reduction by 2.
  - {_target: RemoveFields, params: {fields: [lrs_mask]}}
  - {_target: Resize, params: {scale: 0.5}, io: {inputs: {image: lrs}}}

model:
  _target: DSen2
  params:  # CHANGE: the paper has 128 features and 6 blocks
    {bands_10m: [B02, B03, B04, B08], bands_20m: "${coarse}", scale: 2, features: 32, blocks: 2}
  io: {inputs: {lrs: lrs}, outputs: sr}
dataset:  # Reflectance by each product's metadata. hr_mask leaves out no-data, clouds and shadows.
  training:  # To split the same products, add region: [0, 0, 0.8, 1], gap: 120 here
    _target: Sentinel2Products
    params: {root: "${data}/training", mappings: "${bands}", transforms: "${halve}"}
  validation:  # and region: [0.8, 0, 1, 1], gap: 120 here.
    _target: Sentinel2Products
    params: {root: "${data}/validation", mappings: "${bands}", transforms: "${halve}"}
loss:
  _target: L1
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
validation_metrics:  # PSNR and SSIM for each band, SAM and ERGAS across them
  _target: protocol
  params: {name: multispectral, scale: 2}
  io: {inputs: {x: sr, y: hr, y_mask: hr_mask}}
training:
  epochs: 4  # CHANGE: real scenes need thousands of steps
  steps_per_epoch: 50
  batch_size: 8
  patch_size: 24
