"""Files, archives, decoding, the image cache and downloads."""
