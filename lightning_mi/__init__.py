"""The information plane of any PyTorch Lightning model."""
