"""The built-in networks as PyTorch modules, with the weights of their Keras twins."""
