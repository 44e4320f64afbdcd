# spandrel's networks for `Architecture`. Model files depend on these values, so never change one.
#
# network   The module in spandrel.architectures, and the class in it.
# scale     The option that takes the scale. Without one, `scales` lists what it is: 1 by default.
# scales    The only scales that it has.
# channels  The options that take the number of channels, the input's first. Without any, it takes RGB.
# not_rgb   Options that it needs for any other number of channels than 3.
# options   What the published network has, where the constructor's defaults differ.
# presets   Sizes named after published ones, on top of `options`. The first is the default.
# words     All that an option may be, where other words would add layers that enlarge.
# unshuffle The option by which it reduces its input, and must then enlarge more.
# stacked   The option that counts the channels of the input after that.
# noise_map It reads one more channel, which spandrel adds.
# wrapped   It needs spandrel's steps around it, so spandrel must be able to load its weights.

atd:
  network: ATD.ATD
  scale: upscale
  channels: [in_chans]
  options: {window_size: 16}
  presets:
    base: {embed_dim: 210, depths: &6x6 [6, 6, 6, 6, 6, 6], num_heads: *6x6, num_tokens: 128,
      reducted_dim: 20, upsampler: pixelshuffle}
    light: {embed_dim: 48, num_heads: [4, 4, 4, 4], category_size: 128, reducted_dim: 8,
      convffn_kernel_size: 7, mlp_ratio: 1.0, upsampler: pixelshuffledirect}
aurasr:
  network: AuraSR.AuraSR
  scales: [4]
  wrapped: true
  options: {dim: 64, image_size: 256, input_image_size: 64, skip_connect_scale: 0.4,
    style_network: {dim_in: 128, dim_out: 512, depth: 4}}
craft: {network: CRAFT.CRAFT, scale: upscale, channels: [in_chans]}
dat:
  network: DAT.DAT
  scale: upscale
  channels: [in_chans]
  options: {depth: *6x6, num_heads: *6x6, split_size: [8, 32], expansion_factor: 2.0}
  presets:
    base: {expansion_factor: 4.0}
    small: {split_size: [8, 16]}
    dat2: {}
    light: {embed_dim: 60, depth: [18], num_heads: [6], resi_connection: 3conv,
      upsampler: pixelshuffledirect}
dctlsa: {network: DCTLSA.DCTLSA, scale: upscale, channels: [in_nc, out_nc]}
ditn: {network: DITN.DITN, scale: upscale}
dncnn:
  network: DnCNN.DnCNN
  channels: [in_nc, out_nc]
  options: {nb: 20, act_mode: R}
  words: &activations {act_mode: [R, L, BR, BL, IR, IL]}
drct:
  network: DRCT.DRCT
  scale: upscale
  channels: [in_chans]
  options: {upsampler: pixelshuffle}
  presets:
    base: {}
    large: {depths: &12x6 [6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6], num_heads: *12x6}
drunet:
  network: DRUNet.DRUNet
  channels: [in_nc, out_nc]
  words: *activations
  noise_map: true
  wrapped: true
esrgan:
  network: ESRGAN.ESRGAN
  scale: scale
  scales: [1, 2, 4, 8, 16]
  channels: [in_nc, out_nc]
  unshuffle: shuffle_factor
  stacked: in_nc
  presets:
    base: {}
    anime: {num_blocks: 6}
    x2plus: {shuffle_factor: 2}
fbcnn: {network: FBCNN.FBCNN, channels: [in_nc, out_nc], words: *activations, wrapped: true}
fdat:
  network: FDAT.FDAT
  scale: scale
  channels: [num_in_ch, num_out_ch]
  presets:
    medium: {}
    tiny: {embed_dim: 96, num_groups: 2, depth_per_group: 2, num_heads: 3, ffn_expansion_ratio: 1.5}
    light: {embed_dim: 108, num_groups: 3, depth_per_group: 2}
    large: {embed_dim: 180, depth_per_group: 4, num_heads: 6}
fftformer: {network: FFTformer.FFTformer, channels: [inp_channels, out_channels]}
gfpgan: {network: GFPGAN.GFPGAN, wrapped: true}
grl:
  network: GRL.GRL
  scale: upscale
  channels: [in_channels, out_channels]
  options: {window_size: 32, stripe_size: [64, 64], stripe_shift: true, mlp_ratio: 2.0,
    depths: [4, 4, 4, 4], num_heads_window: [2, 2, 2, 2], num_heads_stripe: [2, 2, 2, 2],
    anchor_window_down_factor: 4, upsampler: pixelshuffle}
  presets:
    base: {embed_dim: 180, depths: [4, 4, 8, 8, 8, 4, 4], num_heads_window: &7x3 [3, 3, 3, 3, 3, 3, 3],
      num_heads_stripe: *7x3, local_connection: true}
    small: {embed_dim: 128}
    tiny: {embed_dim: 64, upsampler: pixelshuffledirect}
hat:
  network: HAT.HAT
  scale: upscale
  channels: [in_chans]
  options: {embed_dim: 180, depths: *6x6, num_heads: *6x6, window_size: 16, mlp_ratio: 2.0}
  presets:
    base: {}
    small: {embed_dim: 144, compress_ratio: 24, squeeze_factor: 24}
    large: {depths: *12x6, num_heads: *12x6}
hvicidnet: {network: HVICIDNet.HVICIDNet}
ipt: {network: IPT.IPT, scale: scale, wrapped: true}
kbnet_l: {network: KBNet.KBNet_l, channels: [inp_channels, out_channels]}
kbnet_s: {network: KBNet.KBNet_s, channels: [img_channel]}
mixdehazenet:
  network: MixDehazeNet.MixDehazeNet
  wrapped: true
  presets:
    base: {depths: [4, 4, 8, 4, 4]}
    tiny: {}
    small: {depths: [2, 2, 4, 2, 2]}
    large: {depths: [8, 8, 16, 8, 8]}
mmrealsr:
  network: MMRealSR.MMRealSR
  scale: scale
  scales: [4]
  channels: [num_in_ch, num_out_ch]
  wrapped: true
moesr: {network: MoESR.MoESR, scale: scale, channels: [in_ch, out_ch]}
mosr:
  network: MoSR.MoSR
  scale: upscale
  channels: [in_ch, out_ch]
  presets:
    base: {}
    tiny: {n_block: 5, dim: 48}
nafnet:
  network: NAFNet.NAFNet
  channels: [img_channel]
  options: {width: 32, enc_blk_nums: [2, 2, 4, 8], middle_blk_num: 12, dec_blk_nums: [2, 2, 2, 2]}
  presets:
    width32: {}
    width64: {width: 64}
    gopro: {width: 64, enc_blk_nums: [1, 1, 1, 28], middle_blk_num: 1, dec_blk_nums: [1, 1, 1, 1]}
omnisr:
  network: OmniSR.OmniSR
  scale: up_scale
  channels: [num_in_ch, num_out_ch]
  options: {res_num: 5}
plksr:
  network: PLKSR.PLKSR
  scale: upscaling_factor
  options: {ccm_type: DCCM}
  presets:
    base: {}
    tiny: {n_blocks: 12, kernel_size: 13, use_ea: false}
rcan: {network: RCAN.RCAN, scale: scale, channels: [n_colors], not_rgb: {norm: false}}
realcugan:
  network: RealCUGAN.UpCunet{scale}x
  scales: [2, 3, 4]
  channels: [in_channels, out_channels]
realplksr:
  network: PLKSR.RealPLKSR
  scale: upscaling_factor
  presets:
    base: {}
    small: {n_blocks: 12, kernel_size: 13, use_ea: false}
restoreformer: {network: RestoreFormer.RestoreFormer, wrapped: true}
retinexformer:
  network: RetinexFormer.RetinexFormer
  wrapped: true
  options: {stage: 1, num_blocks: [1, 2, 2]}
rgt:
  network: RGT.RGT
  scale: upscale
  channels: [in_chans]
  options: {mlp_ratio: 2.0, split_size: [8, 32]}
  presets:
    base: {depth: &8x6 [6, 6, 6, 6, 6, 6, 6, 6], num_heads: *8x6}
    small: {depth: *6x6, num_heads: *6x6}
safmn:
  network: SAFMN.SAFMN
  scale: upscaling_factor
  presets:
    base: {dim: 36}
    large: {dim: 128, n_blocks: 16}
safmnbcie: {network: SAFMNBCIE.SAFMNBCIE, options: {dim: 64}}
scunet: {network: SCUNet.SCUNet, channels: [in_nc]}
seemore:
  network: SeemoRe.SeemoRe
  scale: scale
  options: {num_experts: 3, embedding_dim: 48, lr_space: exp}
  presets:
    base: {num_layers: 8}
    tiny: {embedding_dim: 36}
    large: {num_layers: 16, recursive: 1, use_shuffle: false}
span:
  network: SPAN.SPAN
  scale: upscale
  channels: [num_in_ch, num_out_ch]
  # With norm, the input is multiplied by 255 and the result is never divided again.
  options: {norm: false}
  presets:
    base: {}
    ch52: {feature_channels: 52}
srvgg:
  network: Compact.Compact
  scale: upscale
  channels: [num_in_ch, num_out_ch]
  presets:
    base: {}
    general: {num_conv: 32}
swiftsrgan:
  network: SwiftSRGAN.SwiftSRGAN
  scale: upscale_factor
  scales: [2, 4]
  channels: [in_channels]
swin2sr:
  network: Swin2SR.Swin2SR
  scale: upscale
  channels: [in_chans]
  options: &swin {embed_dim: 180, depths: *6x6, num_heads: *6x6, window_size: 8, mlp_ratio: 2.0}
  presets:
    classical: {upsampler: pixelshuffle}
    light: &light {embed_dim: 60, depths: [6, 6, 6, 6], num_heads: [6, 6, 6, 6],
      upsampler: pixelshuffledirect}
    real: {upsampler: nearest+conv}
swinir:
  network: SwinIR.SwinIR
  scale: upscale
  channels: [in_chans]
  unshuffle: start_unshuffle
  options: *swin
  presets:
    classical: {upsampler: pixelshuffle}
    light: *light
    real: {upsampler: nearest+conv}
    large: {embed_dim: 240, depths: [6, 6, 6, 6, 6, 6, 6, 6, 6], num_heads: [8, 8, 8, 8, 8, 8, 8, 8, 8],
      upsampler: nearest+conv, resi_connection: 3conv}
    denoising: {img_size: 128}
    jpeg: {img_size: 126, window_size: 7, img_range: 255.0}
uformer:
  network: Uformer.Uformer
  channels: [dd_in, in_chans]
  options: {modulator: true}
  presets:
    base: {depths: [1, 2, 8, 8, 2, 8, 8, 2, 1]}
    small: {}
    tiny: {embed_dim: 16}
