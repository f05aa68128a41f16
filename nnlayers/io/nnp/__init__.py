"""Networks in nnabla's .nnp, .nntxt, .prototxt and .protobuf files."""

from nnlayers.io.nnp.editing import NnpNetworkPass
from nnlayers.io.nnp.loader import NnpLoader, NnpNetwork
from nnlayers.io.nnp.saving import save

__all__ = ["NnpLoader", "NnpNetwork", "NnpNetworkPass", "save"]
