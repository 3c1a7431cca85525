"""Convert files of older formats, and validate models as they are loaded."""
