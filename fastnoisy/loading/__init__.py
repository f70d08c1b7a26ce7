"""From sample ids to batches on the device: the order, the crops and the decoders."""
