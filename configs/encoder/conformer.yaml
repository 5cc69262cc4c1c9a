# @package _global_
encoder:
  kind: conformer
  features: {kind: auto}
  subsampling: {kind: depthwise, factor: auto}

# What each size brings, unless a recipe or an override says otherwise.
sizes:
  tiny:
    encoder:
      num_layers: 4
      dim: 96
      kernel_size: 5
      dropout: 0.05
      subsampling: {channels: 32}
      spec_augment: {frequency_share: 0.05, time_masks_per_second: 1}
    augment: {speeds: [0.85, 0.9, 0.95, 1, 1.05, 1.1, 1.15]}
    schedule: {decay: trapezoid}
  small:
    encoder: {num_layers: 16, dim: 176, kernel_size: 31, dropout: 0.1, subsampling: {channels: 128}}
  medium:
    encoder: {num_layers: 18, dim: 256, kernel_size: 31, dropout: 0.1, subsampling: {channels: 256}}
  large:
    encoder: {num_layers: 18, dim: 512, num_heads: 8, kernel_size: 31, dropout: 0.1, subsampling: {channels: 256}}
