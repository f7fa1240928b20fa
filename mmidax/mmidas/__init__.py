"""MMIDAS: coupled mixture autoencoders."""
