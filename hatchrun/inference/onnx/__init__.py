"""Exporting an ensemble as one ONNX file."""
