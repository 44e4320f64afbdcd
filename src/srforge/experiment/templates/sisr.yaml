# Single-image super-resolution. It trains as written, on synthetic pictures.
# For real data, edit the lines marked CHANGE. Then: srforge check sisr.yaml
data: <data>  # CHANGE: holds the folders of high-resolution images named below
scale: 2  # CHANGE: 2, 3, 4, ...

model:
  _target: Compact  # or FSRCNN, EDSR, RRDBNet, my_module.MyNetwork
  params:
    scale: ${scale}
  io: {inputs: {image: lr}, outputs: sr}
dataset:
  training:
    _target: ImageFolders
    params:
      folders: {hr: "${data}/training"}  # CHANGE; lr is made from hr unless you add lr: FOLDER
      scale: ${scale}
  validation:
    _target: ImageFolders
    params:
      folders: {hr: "${data}/validation"}  # CHANGE
      scale: ${scale}
loss:
  _target: L1
  io: {inputs: {x: sr, y: hr}}
validation_metrics:  # PSNR and SSIM as papers report them; PSNR picks the best epoch
  _target: protocol
  params: {name: sr-y, scale: "${scale}"}
  io: {inputs: {x: sr, y: hr}}
training:
  epochs: 4  # CHANGE: 12 epochs of 500 steps suit Compact on real photographs
  steps_per_epoch: 100
  batch_size: 16
  patch_size: 48  # high-resolution pixels; a multiple of the scale
