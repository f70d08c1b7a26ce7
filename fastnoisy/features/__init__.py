"""The feature store: a frozen encoder's output for each image, computed once. `auto`, `audit` and `embed` share it.

encoder  which network, at which size
parts    the files in a node's cache
store    computing what they lack, on all ranks
"""

from fastnoisy.features.encoder import Encoder, default_encoder
from fastnoisy.features.store import Features, stored_features

__all__ = ["Encoder", "Features", "default_encoder", "stored_features"]
