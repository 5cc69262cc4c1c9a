# @package _global_
encoder:
  kind: lstm
  features: {kind: auto}
  subsampling: {kind: depthwise, factor: auto}

# What each size brings, unless a recipe or an override says otherwise.
sizes:
  tiny:
    encoder: {num_layers: 3, dim: 192, dropout: 0.0, subsampling: {channels: 32}}
  small:
    encoder: {num_layers: 6, dim: 512, dropout: 0.1, subsampling: {channels: 128}}
  medium:
    encoder: {num_layers: 8, dim: 768, dropout: 0.1, subsampling: {channels: 256}}
  large:
    encoder: {num_layers: 12, dim: 1280, dropout: 0.1, subsampling: {channels: 256}}
