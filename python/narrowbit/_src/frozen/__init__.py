"""Parameter trees whose kernels are quantized once: freezing, and the stored form."""
