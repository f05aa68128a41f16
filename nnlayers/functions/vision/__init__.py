"""Image augmentation, resampling and detection."""
