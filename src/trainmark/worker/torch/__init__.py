"""A PyTorch module, trained with no Keras."""
