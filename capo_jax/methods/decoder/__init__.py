"""Methods that decode a language model: prompted, or trained by SFT and CAPO."""
