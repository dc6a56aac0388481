"""The workload of a Keras model, on any of its three back ends."""
