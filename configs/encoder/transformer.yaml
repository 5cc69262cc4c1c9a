# @package _global_
encoder:
  kind: transformer
  features: {kind: auto}
  subsampling: {kind: depthwise, factor: auto}

# What each size brings, unless a recipe or an override says otherwise.
sizes:
  tiny:
    encoder: {num_layers: 6, dim: 128, dropout: 0.0, subsampling: {channels: 32}}
  small:
    encoder: {num_layers: 16, dim: 256, dropout: 0.1, subsampling: {channels: 128}}
  medium:
    encoder: {num_layers: 18, dim: 384, num_heads: 6, dropout: 0.1, subsampling: {channels: 256}}
  large:
    encoder: {num_layers: 24, dim: 640, num_heads: 10, dropout: 0.1, subsampling: {channels: 256}}
