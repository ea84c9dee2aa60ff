"""The words that all layers share: pods, the config, reasons and the engine's outputs. Data, with no I/O."""
