"""Export to ONNX. Each function is expanded, and the primitives that result are translated."""

from nnlayers.io.onnx.export import export_onnx

__all__ = ["export_onnx"]
