"""The neural network and its optimizer."""
