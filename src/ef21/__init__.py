"""Train one PyTorch model across slow links with EF21-SGDM."""
