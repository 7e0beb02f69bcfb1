"""The paper's figures, and comparisons of a user's own, as a plot and a CSV file each."""
