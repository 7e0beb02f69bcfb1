"""Built-in models and data readers, the simulator, tuning and the paper's figures."""
