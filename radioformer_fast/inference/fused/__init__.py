"""RadioFormer on fused CPU and GPU kernels, for inference."""
