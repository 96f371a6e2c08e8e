"""Reading a model: probes, lenses, sparse-autoencoder features and word geometry."""
