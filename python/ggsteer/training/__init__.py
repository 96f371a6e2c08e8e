"""From a sentence or a data set to a calibrated vector."""
