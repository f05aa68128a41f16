"""The `cudnn` extension: `cuda`, with cuDNN for convolution and attention."""
