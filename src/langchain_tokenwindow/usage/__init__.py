"""Records the tokens and cost of model calls, and draws them."""
